"""The `meru` encoder: MERU, HyCoCLIP and their CLIP baseline, which share a checkpoint format."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from tasks.checkpoints.contents import tensor_shapes
from tasks.checkpoints.hub import hub_file_at, weights_file
from tasks.encoders.base import EncoderSpec, Lookup, Traits, Weights, WeightsSource
from tasks.encoders.outlook import SHARED_PREFIX_TOKENS, Outlook, transformer_flops
from tasks.errors import WeightsError

if TYPE_CHECKING:
    from torch import device

    from tasks.encoders.models.base import Encoder

_FILE = "checkpoint"
# The width and depth of each published image tower, by the end of its file's name. Each tower takes 197 tokens.
_TOWERS = {"vit_s": (384, 12), "vit_b": (768, 12), "vit_l": (1024, 24)}


class MeruSpec(EncoderSpec):
    """A model in a MERU-format `checkpoint`.

    Every size is read from the checkpoint, except the image tower's number of attention `heads`. By default that is
    inferred from the tower's width, as in the published models.
    """

    module = "tasks.encoders.models.meru"
    fix = "To use a copy of your own, set `checkpoint` to its file, such as meru_vit_b.pth."

    checkpoint: WeightsSource
    heads: Annotated[int, Field(ge=1)] | None = None

    def guess_traits(self) -> Traits:
        return Traits("spherical" if Path(self.checkpoint).name.startswith("clip") else "hyperbolic", has_text=True)

    def _outlook(self, lookup: Lookup) -> Outlook:
        on_hub, name = hub_file_at(self.checkpoint), Path(self.checkpoint).stem
        image_flops = next((transformer_flops(*size, 197) for end, size in _TOWERS.items() if name.endswith(end)), None)
        return Outlook(
            [on_hub] if on_hub else [], (), image_flops, transformer_flops(512, 12, SHARED_PREFIX_TOKENS), 512
        )

    def _identify(self, lookup: Lookup) -> Weights:
        file = weights_file(self.checkpoint, online=lookup.online)
        names = tensor_shapes(file)
        if "textual.posit_embed" not in names:
            raise WeightsError(f"{file} is not a MERU-format checkpoint: it has no textual.posit_embed")
        traits, digest = Traits("hyperbolic" if "curv" in names else "spherical", has_text=True), lookup.digest(file)
        return Weights({"checkpoint": digest, "heads": self.heads}, f"sha256:{digest}", traits, {_FILE: file})

    def _load(self, weights: Weights, device: device) -> Encoder:
        from tasks.encoders.models.meru import Meru

        return Meru(weights.files[_FILE], weights.traits.geometry == "hyperbolic", self.heads, device)
