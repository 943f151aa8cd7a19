"""What can be known of a model before its weights are downloaded: what it will fetch, and what running it costs."""

from collections.abc import Sequence
from dataclasses import dataclass

from tasks.checkpoints.hub import HubFile

SHARED_PREFIX_TOKENS = 3  # about what a causal text tower computes for a pair prompt, once shared prefixes are done


@dataclass(frozen=True)
class Outlook:
    """A model's downloads and its cost. A cost is None if the model's size is unknown.

    Attributes:
        hub_files: The files that the machine which runs the sweep downloads, and sends to the workers.
        worker_files: The files that each machine which embeds downloads for itself.
        image_flops: About how many floating-point operations an image takes.
        prompt_flops: The same for a prompt.
        width: About how many numbers an embedding has.
    """

    hub_files: Sequence[HubFile] = ()
    worker_files: Sequence[HubFile] = ()
    image_flops: float | None = None
    prompt_flops: float = 0.0
    width: int = 768


def transformer_flops(width: int, depth: int, tokens: int) -> float:
    """Count the operations of a transformer on one input: in each block, its twelve square matrices and attention."""
    return float(depth * tokens * (24 * width**2 + 4 * tokens * width))
