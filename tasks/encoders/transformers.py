"""The `transformers` encoder: vision backbones, CLIP, SigLIP and their kin, from the Hugging Face Hub or a folder."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from tasks.checkpoints.beside import account_of_weights
from tasks.checkpoints.contents import read_config
from tasks.checkpoints.hub import HubFile, commit_of
from tasks.encoders.base import EncoderSpec, Lookup, NameOrPath, Traits, Weights
from tasks.encoders.outlook import SHARED_PREFIX_TOKENS, Outlook, transformer_flops
from tasks.errors import WeightsError
from tasks.spec import one_of

if TYPE_CHECKING:
    from torch import device

    from tasks.encoders.models.base import Encoder

Pooling = Annotated[str, one_of(("cls", "patch_mean"))]

MODEL_FILES = (".json", ".safetensors", ".bin", ".txt", ".model")
_CONFIG = "config.json"
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_WITH_TEXT = ("clip", "siglip", "siglip2", "metaclip_2", "aimv2")
_CHANNELS_LAST = ("swin", "sequencer", "hieradet", "sam2_hiera", "mambaout")  # how timm's names of such networks start
_BASE_SIZES = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "image_size": 224,
    "patch_size": 16,
    "max_position_embeddings": 64,
}
_GEMMA_VOCABULARY = 256_000
_BACKBONE, _DUAL = Traits("euclidean", has_text=False), Traits("spherical", has_text=True)


class TransformersSpec(EncoderSpec):
    """A model of the transformers library. `name` is a Hub repository or a local folder.

    A repository is pinned to `revision`, or else to the commit that was first downloaded.
    """

    module = "tasks.encoders.models.transformers"
    fix = "To use a copy of your own, set `name` to a folder written by `save_pretrained`."

    name: NameOrPath
    revision: str | None = None
    pooling: Pooling = "cls"

    def guess_traits(self) -> Traits:
        return _DUAL if any(word in Path(self.name).name.lower() for word in ("clip", "siglip", "-lit")) else _BACKBONE

    def _outlook(self, lookup: Lookup) -> Outlook:
        config = read_config(file := self._config_file(lookup))
        files = [] if Path(self.name).is_absolute() else [HubFile(self.name, _WEIGHTS, commit_of(file))]
        if not _traits(config).has_text and "patch_size" not in config:
            return Outlook(worker_files=files)
        # A configuration may leave out the sizes of a base model.
        vision, text = (_BASE_SIZES | (config.get(key) or config) for key in ("vision_config", "text_config"))
        side = self.preprocess.crop or (vision["image_size"] if "vision_config" in config else 224)
        sizes = (vision["hidden_size"], vision["num_hidden_layers"], side, vision["patch_size"])
        if not all(isinstance(size, int) for size in sizes):
            return Outlook(worker_files=files)
        image_flops = transformer_flops(*sizes[:2], 1 + (side // vision["patch_size"]) ** 2)
        tokens = SHARED_PREFIX_TOKENS if config.get("model_type") == "clip" else text["max_position_embeddings"]
        prompt_flops = transformer_flops(text["hidden_size"], text["num_hidden_layers"], tokens)
        return Outlook((), files, image_flops, prompt_flops, vision["hidden_size"])

    def _config_file(self, lookup: Lookup) -> Path:
        if Path(self.name).is_absolute():
            return Path(self.name, _CONFIG)
        return HubFile(self.name, (_CONFIG,), self.revision).get(online=lookup.online)

    def _identify(self, lookup: Lookup) -> Weights:
        on_hub, config = not Path(self.name).is_absolute(), self._config_file(lookup)
        traits = _traits(settings := read_config(config))
        # This sets aside any cached vectors that were pooled over the wrong axis.
        layout = {"channels": "last"} if str(settings.get("architecture")).startswith(_CHANNELS_LAST) else {}
        if traits.has_text and self.pooling != "cls":
            raise WeightsError(f"{self.name} pools for itself, into the space of its texts. Delete `pooling`")
        if on_hub:
            return Weights({"commit": commit_of(config), "pooling": self.pooling, **layout}, commit_of(config), traits)
        files = {file.name: file for file in sorted(config.parent.iterdir()) if file.suffix in MODEL_FILES}
        digests = {name: lookup.digest(file) for name, file in files.items()}
        revision = ", ".join(f"{name} sha256:{digests[name]}" for name in files if name.endswith(MODEL_FILES[1:3]))
        account = account_of_weights(config.parent, _weights_read(files))
        return Weights({"files": digests, "pooling": self.pooling, **layout}, revision, traits, files, account=account)

    def size(self, weights: Weights) -> float:
        if "commit" not in weights.identity:
            return super().size(weights)
        # Each machine downloads these weights for itself. The names of sharded ones are left out, as those are indexes.
        file = HubFile(
            self.name, tuple(name for name in _WEIGHTS if not name.endswith(".json")), weights.identity["commit"]
        )
        try:
            return super().size(weights) + (path.stat().st_size if (path := file.cached()) else file.remote_size())
        except WeightsError:
            return math.inf

    def _load(self, weights: Weights, device: device) -> Encoder:
        from tasks.encoders.models.transformers import Backbone, DualEncoder

        with self._loading(weights) as source:
            if weights.traits.has_text:
                return DualEncoder(*source, device)
            return Backbone(*source, self.pooling, device)

    @contextmanager
    def _loading(self, weights: Weights) -> Iterator[tuple[str, str | None]]:
        """Yield the name and the revision for `from_pretrained`.

        If the Hub refuses access to the weights, transformers reports them as absent. So after a failure, this asks the
        Hub for the real reason.
        """
        if "commit" not in weights.identity:
            yield str(weights.files[_CONFIG].parent), None
            return
        try:
            yield self.name, weights.identity["commit"]
        except WeightsError:
            if not (file := HubFile(self.name, _WEIGHTS, weights.identity["commit"])).cached():
                file.remote_size()
            raise


def _weights_read(files: Mapping[str, Path]) -> list[Path]:
    """Return the files of a folder from which transformers takes the weights."""
    first = next((name for name in _WEIGHTS if name in files), "")
    names = read_config(files[first]).get("weight_map", {}).values() if first.endswith(".json") else [first]
    return [files[name] for name in names if name in files]


def _traits(config: dict[str, Any]) -> Traits:
    """Return a model's traits, given its `config.json`.

    SigLIP 2 at a fixed size has the same `model_type` as the first SigLIP, and is recognised by Gemma's tokenizer. It
    was trained on lower-case text but that tokenizer keeps capitals, so its prompts must be put in lower case.
    """
    if config.get("model_type") not in _WITH_TEXT:
        return _BACKBONE
    vocabulary = (config.get("text_config") or {}).get("vocab_size", 0)
    is_second = config["model_type"] == "siglip2" or (
        config["model_type"] == "siglip" and vocabulary >= _GEMMA_VOCABULARY
    )
    return replace(_DUAL, lower_case=is_second)
