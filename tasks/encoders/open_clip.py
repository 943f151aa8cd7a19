"""The `open_clip` encoder: any of that library's architectures, with published weights or a file."""

import importlib.util
import sys
from collections import Counter
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Self

from pydantic import AfterValidator, ValidationInfo, model_validator

from tasks.account import Item, Use
from tasks.checkpoints.hub import HUB_SCHEME, HubFile, account_of_weights, hub_file_at, read_config, weights_file
from tasks.checkpoints.torch_file import stored_state
from tasks.encoders.base import EncoderSpec, Lookup, NameOrPath, Traits, Weights, name_or_path
from tasks.errors import WeightsError, nearest, suggest

CONFIG, WEIGHTS_KEY = "open_clip_config.json", "open_clip/weights"

_HUB_PREFIX = "hf-hub:"
_PREPROCESS_KEYS = ("mean", "std", "interpolation", "resize_mode")
_WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
_TOKENIZER_FILES = (".json", ".txt", ".model")


def architectures() -> dict[str, Path]:
    """Return the configuration file of each of open_clip's built-in architectures, by name."""
    return {path.stem: path for path in sorted((_library() / "model_configs").glob("*.json"))}


def _architecture(text: str, info: ValidationInfo) -> str:
    known = {name.lower(): name for name in architectures()}
    if name := known.get(text.strip().lower().replace("/", "-").replace("@336px", "-336")):
        return name
    if text.startswith(_HUB_PREFIX):
        return text
    if Path(folder := name_or_path(text.removeprefix("local-dir:"), info)).is_absolute():
        return folder
    raise ValueError(
        f"open_clip has no architecture {text!r}. {nearest(text, known.values())}"
        f"Give one of its names, a folder, or {_HUB_PREFIX}owner/repository"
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
        if self.name in architectures():
            if self.pretrained is None:
                tags = ", ".join(_tags_of(self.name)) or "it has none"
                raise ValueError(f"the key 'pretrained' is missing. Give a file, or a tag of {self.name}: {tags}")
        elif self._tag:
            raise ValueError(f"a tag such as {self.pretrained!r} goes with an architecture's name only. Delete it")
        return self

    def guess_traits(self) -> Traits:
        return Traits("spherical", has_text=True)

    def hub_files(self, lookup: Lookup) -> list[HubFile]:
        if self._tag:
            repository, _, name = _about_tag(self.name, self._tag)["hf_hub"].rpartition("/")
            return [HubFile(repository, (name,) if name else _WEIGHTS)]
        if self.name.startswith(_HUB_PREFIX) and not self.pretrained:
            return [HubFile(self.name.removeprefix(_HUB_PREFIX), _WEIGHTS)]
        return list(filter(None, [hub_file_at(self.pretrained or "")]))

    @property
    def _tag(self) -> str | None:
        """The value of `pretrained`, unless that is a file."""
        return None if (self.pretrained or "").startswith(("/", HUB_SCHEME)) else self.pretrained

    def _identify(self, lookup: Lookup) -> Weights:
        if on_hub := self.hub_files(lookup):
            file = on_hub[0].get(online=lookup.online)
        else:
            file = weights_file(self.pretrained, online=False) if self.pretrained else _weights_in(Path(self.name))
        architecture, preprocess, doubts = self._configuration(file, lookup)
        files = {WEIGHTS_KEY: file}
        account = [*stored_state(file)[1], *(Item("file", file.name, Use.UNDECIDED, doubt) for doubt in doubts)]
        if (folder := Path(self.name)).is_absolute():
            files |= {f"open_clip/{f.name}": f for f in sorted(folder.iterdir()) if f.suffix in _TOKENIZER_FILES}
            account += account_of_weights(folder, [file])
        digests = {name: lookup.digest(path) for name, path in files.items()}
        preprocess = {key: preprocess[key] for key in _PREPROCESS_KEYS if preprocess.get(key) is not None}
        identity: dict[str, Any] = {"files": digests, "architecture": architecture, "preprocess": preprocess}
        if self.layers and "vitamin" in str(architecture.get("vision_cfg")):
            identity["corrected"] = "1"  # this sets aside cached layers that were taken from the network's stem
        return Weights(identity, f"sha256:{digests[WEIGHTS_KEY]}", self.guess_traits(), files, account=account)

    def _configuration(self, file: Path, lookup: Lookup) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
        """Return the `model_cfg` and the `preprocess_cfg` that a file of weights needs, and any doubts about them."""
        built_in, doubts, needs_quick = architectures(), [], None
        if self.name in built_in:
            architecture = read_config(built_in[self.name])
            if self._tag:
                preprocess = _about_tag(self.name, self._tag)
                needs_quick = preprocess.get("quick_gelu", False)
            elif _has_configuration(file, architecture):
                beside, preprocess = _read_configuration(file.with_name(CONFIG))
                needs_quick = beside.get("quick_gelu", False)
            else:
                preprocess, disputed = usual_preprocess(self.name)
                if disputed and not self.preprocess.changes():
                    doubts.append(
                        f"does not say which preprocessing it needs, and the published weights of {self.name} differ "
                        f"in {', '.join(disputed)}. Put its {CONFIG} beside it, or set `preprocess`."
                    )
        else:
            config = Path(self.name, CONFIG)
            if self.name.startswith(_HUB_PREFIX):
                config = HubFile(self.name.removeprefix(_HUB_PREFIX), (config.name,)).get(online=lookup.online)
            architecture, preprocess = _read_configuration(config)
            needs_quick = architecture.get("quick_gelu", False)
        stated = [each for each in (needs_quick, architecture.get("quick_gelu"), self.quick_gelu) if each is not None]
        if len(set(stated)) > 1:
            needed = "QuickGELU" if stated[0] else "plain GELU"
            raise WeightsError(f"these weights need {needed}, but `name` or `quick_gelu` asks for the other")
        if not stated and f"{self.name}-quickgelu" in built_in:
            doubts.append(
                "does not say which activation it needs. Set `quick_gelu: true` if the weights are of OpenAI, MetaCLIP "
                "or DFN, or were tuned from those, and otherwise `quick_gelu: false`."
            )
        return architecture | {"quick_gelu": any(stated)}, preprocess, doubts


def _read_configuration(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    config = read_config(path)
    if not isinstance(config.get("model_cfg"), dict):
        raise WeightsError(f"{path} has no `model_cfg`")
    return config["model_cfg"], config.get("preprocess_cfg") or {}


def _has_configuration(file: Path, architecture: dict[str, Any]) -> bool:
    """Return whether a configuration lies beside a file of weights, and is not that of another model."""
    if not (config := file.with_name(CONFIG)).is_file():
        return False
    sizes = ("image_size", "layers", "width", "patch_size", "timm_model_name")
    ours, theirs = (each.get("vision_cfg", {}) for each in (architecture, _read_configuration(config)[0]))
    return file.name in _WEIGHTS or all(ours[key] == theirs[key] for key in sizes if key in ours and key in theirs)


def _weights_in(folder: Path) -> Path:
    usual = [folder / name for name in _WEIGHTS if (folder / name).is_file()]
    others = [path for path in folder.glob("*") if path.suffix in (".safetensors", ".bin", ".pt", ".pth")]
    if not usual and len(others) != 1:
        raise WeightsError(f"{folder} is not a model's folder: it has no {_WEIGHTS[0]}")
    return (usual or others)[0]


def usual_preprocess(architecture: str) -> tuple[dict[str, Any], list[str]]:
    """Return the commonest preprocessing of an architecture's published weights, and the keys on which some differ.

    Entries that have open_clip's default values are left out.
    """
    defaults = _pretrained()._pcfg()
    tags = [defaults | _about_tag(architecture, tag) for tag in _tags_of(architecture)] or [defaults]
    recipes = Counter(tuple(tag[key] for key in _PREPROCESS_KEYS) for tag in tags)
    usual = dict(zip(_PREPROCESS_KEYS, recipes.most_common(1)[0][0], strict=True))
    disputed = [key for key in usual if any(tag[key] != usual[key] for tag in tags)]
    return {key: value for key, value in usual.items() if value != defaults[key]}, disputed


def _about_tag(architecture: str, tag: str) -> dict[str, Any]:
    """Return where the weights with a tag are, and the activation and the preprocessing that they need."""
    if about := _pretrained().get_pretrained_cfg(architecture, tag):
        return about
    raise WeightsError(f"{architecture} has no weights tagged {tag!r}. {suggest(tag, _tags_of(architecture))}")


def _library() -> Path:
    spec = importlib.util.find_spec("open_clip")
    assert spec and spec.origin, "open_clip is not installed"
    return Path(spec.origin).parent


@cache
def _pretrained() -> ModuleType:
    """Import open_clip's `pretrained` module, which holds the table of tags, without importing torch.

    The module does not need torch but open_clip's `__init__` does, so it is imported under another package name.
    """
    package = sys.modules["_open_clip_tables"] = ModuleType("_open_clip_tables")
    package.__path__ = [str(_library())]
    return importlib.import_module("_open_clip_tables.pretrained")


def _tags_of(architecture: str) -> list[str]:
    """Return the tags of an architecture's published weights."""
    return _pretrained().list_pretrained_tags_by_model(architecture)
