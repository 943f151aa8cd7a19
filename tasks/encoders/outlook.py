"""Estimating a model's downloads and running cost before its weights are downloaded."""

from collections.abc import Sequence
from dataclasses import dataclass

from tasks.checkpoints.hub import HubFile

# Roughly how many tokens a causal text tower computes for each pair's prompt, given that prompts share their prefixes.
SHARED_PREFIX_TOKENS = 3


@dataclass(frozen=True)
class Outlook:
    """A model's downloads and its estimated cost.

    Attributes:
        hub_files: The files that the driver's machine downloads and sends to the workers.
        worker_files: The files that each embedding machine downloads for itself.
        image_flops: The approximate floating-point operations for one image, or None if the model's size is unknown.
        prompt_flops: The approximate floating-point operations for one prompt.
        width: The approximate number of dimensions of an embedding.
    """

    hub_files: Sequence[HubFile] = ()
    worker_files: Sequence[HubFile] = ()
    image_flops: float | None = None
    prompt_flops: float = 0.0
    width: int = 768


def transformer_flops(width: int, depth: int, tokens: int) -> float:
    """Return the floating-point operations that a transformer needs for one input.

    For each token, a block's weights (equal to twelve `width` by `width` matrices) cost `24 * width**2`, and its
    attention costs `4 * tokens * width`.
    """
    return float(depth * tokens * (24 * width**2 + 4 * tokens * width))
