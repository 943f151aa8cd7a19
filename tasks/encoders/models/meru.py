"""Running a MERU-format checkpoint: a timm ViT, and CLIP's text transformer with plain GELU."""

import math
from functools import partial
from typing import Any

import torch
from open_clip.tokenizer import SimpleTokenizer
from open_clip.transformer import ResidualAttentionBlock
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from tasks.checkpoints.state import NoRandomWeights, State, load_exactly, read_state
from tasks.encoders.base import Weights
from tasks.encoders.kinds import MeruSpec
from tasks.encoders.models.base import Encoder
from tasks.encoders.models.causal import CausalTower, clip_tokens
from tasks.errors import WeightsError
from tasks.images.preprocess import Preprocess

_KIND = "a MERU-format checkpoint"
_HEAD_WIDTH = 64
_SMALL_HEADS = {384: 12}  # the published ViT-S models have twice as many heads as timm's
_UNUSED = ("logit_scale", "textual.attn_mask")
_HYPERBOLIC = ("curv", "visual_alpha", "textual_alpha")


def load(spec: MeruSpec, weights: Weights, device: torch.device) -> Encoder:
    """Build the network that a checkpoint describes, and load its tensors."""
    file = weights.files["checkpoint"]
    state = {key: value for key, value in read_state(file).items() if key not in _UNUSED}
    try:
        with NoRandomWeights():
            model = _build(state, spec.heads)
    except (KeyError, ValueError, IndexError) as error:
        raise WeightsError(f"{file} is not {_KIND}: a tensor is missing or misshapen ({error})") from error
    load_exactly(model, state, file, _KIND, device)
    return Meru(model)


class Meru(Encoder):
    """A loaded MERU-format model.

    A hyperbolic model's vectors are the space coordinates of its points. The CLIP baseline's vectors are its
    unnormalised features.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self.curvature = math.exp(float(model.curv)) if hasattr(model, "curv") else None
        side, text = model.visual.patch_embed.img_size[0], model.textual
        mean, std = (tuple(values.flatten().tolist()) for values in (model.pixel_mean, model.pixel_std))
        super().__init__(nn.Sequential(model.visual, model.visual_proj), Preprocess(side, side, mean=mean, std=std))
        causal = CausalTower(
            partial(clip_tokens, SimpleTokenizer(context_length=len(text.posit_embed))),
            text.token_embed.weight,
            text.posit_embed,
            text.resblocks,
            nn.Sequential(text.ln_final, model.textual_proj),
        )
        self.text_tower = lambda prompts: self._to_points(causal(prompts), "textual_alpha")

    def finish(self, features: Tensor) -> Tensor:
        return self._to_points(features, "visual_alpha")

    def _to_points(self, features: Tensor, log_scale: str) -> Tensor:
        """Scale the features and apply the exponential map at the origin. The baseline's features are unchanged.

        `tasks.geometry` has the same map, but encoders must run without geoopt.
        """
        if self.curvature is None:
            return features.float()
        tangents = features.double() * getattr(self._model, log_scale).double().exp()
        angles = (math.sqrt(self.curvature) * tangents.norm(dim=-1, keepdim=True)).clamp_min(1e-100)
        return (tangents * angles.sinh() / angles).float()


def _build(state: State, heads: int | None) -> Any:
    """Build a model whose sizes and parameter names match `state`. The weights are not loaded into it."""

    def depth(prefix: str) -> int:
        return len({key.removeprefix(prefix).partition(".")[0] for key in state if key.startswith(prefix)})

    width, _, patch, _ = state["visual.patch_embed.proj.weight"].shape
    if width % (heads := heads or _SMALL_HEADS.get(width, max(width // _HEAD_WIDTH, 1))):
        raise WeightsError(f"{heads} heads do not divide the image tower's width of {width}. Set `heads`")
    model = nn.Module()
    model.visual = VisionTransformer(
        img_size=patch * math.isqrt(state["visual.pos_embed"].shape[1] - 1),
        patch_size=patch,
        num_classes=0,
        embed_dim=width,
        depth=depth("visual.blocks."),
        num_heads=heads,
        norm_layer=partial(nn.LayerNorm, eps=1e-5),
        weight_init="skip",
    )
    context, text_width = state["textual.posit_embed"].shape
    text_heads, shared_width = max(text_width // _HEAD_WIDTH, 1), len(state["visual_proj.weight"])
    model.textual = text = nn.Module()
    text.token_embed = nn.Embedding(len(state["textual.token_embed.weight"]), text_width)
    text.posit_embed = nn.Parameter(torch.empty(context, text_width))
    blocks = [ResidualAttentionBlock(text_width, text_heads) for _ in range(depth("textual.resblocks."))]
    text.resblocks, text.ln_final = nn.ModuleList(blocks), nn.LayerNorm(text_width)
    model.visual_proj = nn.Linear(width, shared_width, bias=False)
    model.textual_proj = nn.Linear(text_width, shared_width, bias=False)
    for name in ("pixel_mean", "pixel_std"):
        model.register_buffer(name, torch.empty(3, 1, 1))
    if "curv" in state:
        for name in _HYPERBOLIC:
            model.register_buffer(name, torch.empty(()))
    return model
