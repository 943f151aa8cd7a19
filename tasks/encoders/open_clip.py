"""The `open_clip` encoder: any of that library's architectures, with published weights or a file."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import AfterValidator, ValidationInfo, model_validator

from tasks.account import Item, Use
from tasks.checkpoints import open_clip
from tasks.checkpoints.beside import account_of_weights
from tasks.checkpoints.hub import HUB_SCHEME
from tasks.encoders.base import EncoderSpec, Lookup, NameOrPath, Traits, Weights, name_or_path
from tasks.encoders.outlook import SHARED_PREFIX_TOKENS, Outlook, transformer_flops
from tasks.errors import nearest

if TYPE_CHECKING:
    from torch import device

    from tasks.encoders.models.open_clip import OpenClip

_FILE = "open_clip/weights"
_TOKENIZER_FILES = (".json", ".txt", ".model")


def _architecture(text: str, info: ValidationInfo) -> str:
    known = {name.lower(): name for name in open_clip.architectures()}
    if name := known.get(text.strip().lower().replace("/", "-").replace("@336px", "-336")):
        return name
    if text.startswith(open_clip.HUB_PREFIX):
        return text
    if Path(folder := name_or_path(text.removeprefix("local-dir:"), info)).is_absolute():
        return folder
    raise ValueError(
        f"open_clip has no architecture {text!r}. {nearest(text, known.values())}"
        f"Give one of its names, a folder, or {open_clip.HUB_PREFIX}owner/repository"
    )


Architecture = Annotated[str, AfterValidator(_architecture)]


class OpenClipSpec(EncoderSpec):
    """A model of the open_clip library.

    `name` is either an architecture, whose weights are given by a `pretrained` tag or file, or a folder or Hub
    repository that has its own configuration.
    """

    module = "tasks.encoders.models.open_clip"
    fix = "To use a copy of your own, set `pretrained` to its file, such as open_clip_model.safetensors."

    name: Architecture
    pretrained: NameOrPath | None = None
    quick_gelu: bool | None = None

    @model_validator(mode="after")
    def _check_pretrained(self) -> Self:
        is_file = self.pretrained is not None and self.pretrained.startswith(("/", HUB_SCHEME))
        if self.name in open_clip.architectures():
            if self.pretrained is None:
                tags = ", ".join(open_clip.tags_of(self.name)) or "it has none"
                raise ValueError(f"the key 'pretrained' is missing. Give a file, or a tag of {self.name}: {tags}")
        elif self.pretrained and not is_file:
            raise ValueError(f"a tag such as {self.pretrained!r} goes with an architecture's name only. Delete it")
        return self

    def guess_traits(self) -> Traits:
        return Traits("spherical", has_text=True)

    def _outlook(self, lookup: Lookup) -> Outlook:
        architecture, on_hub = open_clip.preview(self.name, self.pretrained, online=lookup.online)
        vision, text, image_flops = architecture.get("vision_cfg", {}), architecture.get("text_cfg", {}), None
        if all(isinstance(vision.get(key), int) for key in ("width", "layers", "image_size", "patch_size")):
            tokens = 1 + (vision["image_size"] // vision["patch_size"]) ** 2
            image_flops = transformer_flops(vision["width"], vision["layers"], tokens)
        tokens = text.get("context_length", 77) if text.get("no_causal_mask") else SHARED_PREFIX_TOKENS
        prompt_flops = transformer_flops(text.get("width", 512), text.get("layers", 12), tokens)
        return Outlook([on_hub] if on_hub else [], (), image_flops, prompt_flops, architecture.get("embed_dim", 768))

    def _identify(self, lookup: Lookup) -> Weights:
        found = open_clip.find(self.name, self.pretrained, self.quick_gelu, online=lookup.online)
        files = {_FILE: found.file}
        if Path(self.name).is_absolute():
            beside = sorted(file for file in Path(self.name).iterdir() if file.suffix in _TOKENIZER_FILES)
            files |= {f"open_clip/{file.name}": file for file in beside}
        digests = {name: lookup.digest(file) for name, file in files.items()}
        identity = {"files": digests, "architecture": found.architecture, "preprocess": found.preprocess}
        account = account_of_weights(Path(self.name), [found.file]) if Path(self.name).is_absolute() else []
        if found.assumed_gelu:
            doubt = (
                "does not say which activation it needs. Set `quick_gelu: true` if the weights are of OpenAI, MetaCLIP "
                "or DFN, or were tuned from those, and otherwise `quick_gelu: false`."
            )
            account.append(Item("file", found.file.name, Use.UNDECIDED, doubt))
        if found.disputed and not self.preprocess.changes():
            doubt = (
                f"does not say which preprocessing it needs, and the published weights of {self.name} differ in "
                f"{', '.join(found.disputed)}. Put its {open_clip.CONFIG} beside it, or set `preprocess`."
            )
            account.append(Item("file", found.file.name, Use.UNDECIDED, doubt))
        return Weights(identity, f"sha256:{digests[_FILE]}", self.guess_traits(), files, account=account)

    def _load(self, weights: Weights, device: device) -> OpenClip:
        from tasks.encoders.models.open_clip import OpenClip

        config = weights.files.get(f"open_clip/{open_clip.CONFIG}")
        name = f"local-dir:{config.parent}" if config else self.name
        architecture, preprocess = weights.identity["architecture"], weights.identity["preprocess"]
        return OpenClip(name, architecture, preprocess, weights.files[_FILE], device)
