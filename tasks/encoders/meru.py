"""The `meru` encoder: MERU, HyCoCLIP and their CLIP baseline, which share a checkpoint format."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from tasks.checkpoints.contents import stored_state
from tasks.checkpoints.hub import HubFile, hub_file_at, weights_file
from tasks.encoders.base import EncoderSpec, Lookup, Traits, Weights, WeightsSource
from tasks.errors import WeightsError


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

    def hub_files(self, lookup: Lookup) -> list[HubFile]:
        return list(filter(None, [hub_file_at(self.checkpoint)]))

    def _identify(self, lookup: Lookup) -> Weights:
        file = weights_file(self.checkpoint, online=lookup.online)
        names, account = stored_state(file)
        if "textual.posit_embed" not in names:
            raise WeightsError(f"{file} is not a MERU-format checkpoint: it has no textual.posit_embed")
        traits, digest = Traits("hyperbolic" if "curv" in names else "spherical", has_text=True), lookup.digest(file)
        identity = {"checkpoint": digest, "heads": self.heads}
        return Weights(identity, f"sha256:{digest}", traits, {"checkpoint": file}, account=account)
