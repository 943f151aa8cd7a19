"""The `transformers` encoder: vision backbones, CLIP, SigLIP and their kin, from the Hugging Face Hub or a folder."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from tasks.checkpoints.hub import HubFile, account_of_weights, commit_of, read_config
from tasks.encoders.base import EncoderSpec, Lookup, NameOrPath, Traits, Weights
from tasks.errors import WeightsError
from tasks.spec import one_of

Pooling = Annotated[str, one_of(("auto", "cls", "patch_mean"))]

_MODEL_FILES = (".json", ".safetensors", ".bin", ".txt", ".model")
_CONFIG = "config.json"
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_WITH_TEXT = ("clip", "siglip", "siglip2", "metaclip_2", "aimv2")
_CHANNELS_LAST = ("swin", "sequencer", "hieradet", "sam2_hiera", "mambaout")  # how timm's names of such networks start
# The backbones whose embedding is their class token. ViT's pooler is left out on purpose, as it is seldom trained.
_CLASS_TOKEN_FAMILIES = (
    "vit(_mae|_msn)?|deit|dinov2.*|dinov3_vit|data2vec-vision|internvl_vision|pvt|sapiens2|tipsv2_.*"
)
# For each choice, the families whose vectors have been corrected. Their identity says so, which sets cached ones aside.
_CORRECTED = {
    "cls": "aimv2_vision|pixio|pit_.*distilled|vit_.*_reg.*_gap",
    "patch_mean": "aimv2|detr|dinov3_convnext|radio|yolos|pit_",
    "layers": "aimv2|detr|radio|swiftformer$|yolos|pit_|cait|convit|xcit|rdnet|tnt|vitamin",
    "preprocess": "efficientnet$|levit$",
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
    pooling: Pooling = "auto"

    def guess_traits(self) -> Traits:
        return _DUAL if any(word in Path(self.name).name.lower() for word in ("clip", "siglip", "-lit")) else _BACKBONE

    def hub_files(self, lookup: Lookup) -> list[HubFile]:
        if Path(self.name).is_absolute():
            return []
        return [HubFile(self.name, _WEIGHTS, commit_of(self._config_file(lookup)), is_for_workers=True)]

    def _config_file(self, lookup: Lookup) -> Path:
        if Path(self.name).is_absolute():
            return Path(self.name, _CONFIG)
        return HubFile(self.name, (_CONFIG,), self.revision).get(online=lookup.online)

    def _identify(self, lookup: Lookup) -> Weights:
        config = read_config(file := self._config_file(lookup))
        if config.get("model_type") in _WITH_TEXT and self.pooling == "patch_mean":
            raise WeightsError(f"{self.name} pools for itself, into the space of its texts. Delete `pooling`")
        identity = {"pooling": "cls" if self.pooling == "auto" and _has_class_embedding(config) else self.pooling}
        traits = _traits(config, identity["pooling"])
        family = str(config.get("architecture") or config.get("model_type"))  # timm's name, or else transformers'
        chosen = {identity["pooling"]: True, "layers": self.layers, "preprocess": self.preprocess.changes()}
        if any(chosen.get(choice) and re.match(families, family) for choice, families in _CORRECTED.items()):
            identity["corrected"] = "1"
        if "architecture" in config and family.startswith(_CHANNELS_LAST):
            identity["channels"] = "last"
        if not Path(self.name).is_absolute():
            return Weights({"commit": commit_of(file), **identity}, commit_of(file), traits)
        files = {path.name: path for path in sorted(file.parent.iterdir()) if path.suffix in _MODEL_FILES}
        digests = {name: lookup.digest(path) for name, path in files.items()}
        revision = ", ".join(f"{name} sha256:{digests[name]}" for name in files if name.endswith(_MODEL_FILES[1:3]))
        first = next((name for name in _WEIGHTS if name in files), "")
        read = read_config(files[first]).get("weight_map", {}).values() if first.endswith(".json") else [first]
        account = account_of_weights(file.parent, [file.with_name(name) for name in read if name in files])
        return Weights({"files": digests, **identity}, revision, traits, files, account=account)

    def size(self, weights: Weights) -> float:
        if "commit" not in weights.identity:
            return super().size(weights)
        file = HubFile(self.name, _WEIGHTS[::2], weights.identity["commit"])  # an index does not tell its shards' size
        try:
            return super().size(weights) + (path.stat().st_size if (path := file.cached()) else file.remote_size())
        except WeightsError:
            return math.inf

    def source(self, weights: Weights) -> tuple[str, str | None]:
        """Download the weights if need be, and return the name and the revision for `from_pretrained`."""
        if "commit" not in weights.identity:
            return str(weights.files[_CONFIG].parent), None
        # If the Hub refused the weights, transformers would report them as absent.
        HubFile(self.name, _WEIGHTS, weights.identity["commit"]).get(online=True)
        return self.name, weights.identity["commit"]


def _has_class_embedding(config: dict[str, Any]) -> bool:
    """Return whether `pooling: auto` is the same as `cls` for a model, so that both share their cached vectors."""
    kind, name = str(config.get("model_type")), str(config.get("architecture"))
    is_token_pooled = config.get("global_pool") == "token" and not re.search("distilled|crossvit", name)  # two tokens
    is_known = kind in _WITH_TEXT or re.fullmatch(_CLASS_TOKEN_FAMILIES, kind) is not None
    return is_token_pooled or is_known or config.get("use_mean_pooling") is False


def _traits(config: dict[str, Any], pooling: str) -> Traits:
    """Return a model's traits, given its `config.json`.

    SigLIP 2 at a fixed size has the same `model_type` as the first SigLIP, and is recognised by Gemma's tokenizer. It
    was trained on lower-case text but that tokenizer keeps capitals, so its prompts must be put in lower case.
    """
    if (kind := config.get("model_type")) in _WITH_TEXT:
        vocabulary = (config.get("text_config") or {}).get("vocab_size", 0)
        return replace(_DUAL, lower_case=kind == "siglip2" or (kind == "siglip" and vocabulary >= _GEMMA_VOCABULARY))
    # The image tower of such a model, saved by itself, gives vectors in the same space.
    names = f"{kind} {config.get('architecture')} {config.get('architectures')}"
    is_tower = pooling == "auto" and ("siglip" in names or "WithProjection" in names)
    return replace(_BACKBONE, geometry="spherical") if is_tower else _BACKBONE
