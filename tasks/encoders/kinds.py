"""The encoders by the names that a sweep file uses, and the entries of the two that no library provides.

`meru` is MERU, HyCoCLIP and their CLIP baseline, which share a checkpoint format. `talk2dino` is DINOv2, with CLIP's
text features projected into its space.
"""

import hashlib
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import Field

from tasks.checkpoints.hub import HubFile, hub_file_at, weights_file
from tasks.checkpoints.torch_file import stored_state
from tasks.download import download
from tasks.encoders.base import EncoderSpec, Lookup, ModelSpec, NameOrPath, Traits, Weights, WeightsSource
from tasks.encoders.open_clip import Architecture, OpenClipSpec, architectures
from tasks.encoders.precomputed import PrecomputedSpec, ScoresSpec
from tasks.encoders.transformers import Pooling, TransformersSpec
from tasks.errors import DownloadError, NotDownloadedError, WeightsError

SOURCE = "https://raw.githubusercontent.com/lorebianchi98/Talk2DINO/4918c2df1d00c644ecc7f34de070694af1a8bc69/weights"
# The published projection of each backbone, and its git blob id.
PROJECTIONS = {
    "dinov2-with-registers-base": ("vitb_mlp_infonce.pth", "2e8fd64706f39b247c71a0b10a46c3d98cff440e"),
    "dinov2-with-registers-large": ("vitl_mlp_infonce.pth", "21a0038cc793403648264fe9c90a29c9533770a3"),
}
PROJECTION_KEY = "projection/weights"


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


class Talk2DinoSpec(TransformersSpec):
    """A Talk2DINO model.

    `name` is the DINOv2 backbone. `projection` maps text features into the backbone's space. `text_name` and
    `text_pretrained` give the open_clip model that computes those text features.
    """

    fix = (
        "To use copies of your own, set `name` to DINOv2's folder, `projection` to Talk2DINO's .pth file, and "
        "`text_pretrained` to the open_clip file of OpenAI's ViT-B-16."
    )

    pooling: Pooling = "patch_mean"
    projection: WeightsSource | None = None
    text_name: Architecture = "ViT-B-16"
    text_pretrained: NameOrPath | None = None

    def guess_traits(self) -> Traits:
        return Traits("euclidean", has_text=True, zero_shot="patches")

    def hub_files(self, lookup: Lookup) -> list[HubFile]:
        files = [*super().hub_files(lookup), *self.text_model().hub_files(lookup)]
        self._projection_file(lookup)  # the file is small, and downloading it is the only check of its URL
        return files

    def _identify(self, lookup: Lookup) -> Weights:
        image, text = super()._identify(lookup), self.text_model()._identify(lookup)
        if image.traits.has_text:
            raise WeightsError(f"{self.name} has a text tower of its own, so it is no DINOv2")
        file = self._projection_file(lookup)
        if "linear_layer.weight" not in stored_state(file)[0]:
            raise WeightsError(f"{file} is not a Talk2DINO projection: it has no linear_layer.weight")
        digest = lookup.digest(file)
        return Weights(
            {**image.identity, "text": text.identity, "projection": digest},
            f"{image.revision}, text {text.revision}, projection sha256:{digest}",
            self.guess_traits(),
            {**image.files, **text.files, PROJECTION_KEY: file},
            account=image.account,
        )

    def text_model(self) -> OpenClipSpec:
        """Return the spec of the open_clip model that embeds the prompts.

        The projections were trained on OpenAI's weights, so a file without a configuration is assumed to need
        QuickGELU.
        """
        built_in = self.text_name in architectures()
        pretrained = self.text_pretrained or ("openai" if built_in else None)
        return OpenClipSpec.model_construct(name=self.text_name, pretrained=pretrained, quick_gelu=built_in or None)

    def _projection_file(self, lookup: Lookup) -> Path:
        if self.projection:
            return weights_file(self.projection, online=lookup.online)
        if (backbone := Path(self.name).name) not in PROJECTIONS:
            raise WeightsError(f"a projection is published only for {' and '.join(PROJECTIONS)}")
        name, blob = PROJECTIONS[backbone]
        target, flaw_of = lookup.downloads / blob / name, partial(_flaw, blob)
        if target.is_file() and not flaw_of(target):
            return target
        if not lookup.online:
            raise NotDownloadedError(f"{SOURCE}/{name} has not been downloaded yet")
        try:
            return download(f"{SOURCE}/{name}", target, flaw_of)
        except DownloadError as error:
            raise WeightsError(str(error)) from error


def _flaw(blob: str, file: Path) -> str | None:
    """Describe how a file differs from the published one with the git blob id `blob`, or return None if it matches."""
    content = file.read_bytes()
    found = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    return None if found == blob else f"is not the published one (its git blob id is {found}, not {blob})"


ENCODERS: dict[str, type[ModelSpec]] = {
    "transformers": TransformersSpec,
    "open_clip": OpenClipSpec,
    "meru": MeruSpec,
    "talk2dino": Talk2DinoSpec,
    "precomputed": PrecomputedSpec,
    "scores": ScoresSpec,
}
