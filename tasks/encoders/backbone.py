"""Running a vision backbone of the transformers library."""

from typing import Any

import torch
import transformers
from PIL.Image import Image
from torch import Tensor

from tasks.encoders.transformers import FIX
from tasks.errors import WeightsError, first_line

# Weights that no embedding passes through, and that checkpoints saved with another head lack.
_UNUSED = ("pooler.", "mask_token")


class Backbone:
    """The class token, or the mean patch, of a model's last layer, after the model's own preprocessing."""

    def __init__(self, name: str, revision: str | None, pooling: str, device: torch.device) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        options: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
        try:
            self._processor = transformers.AutoImageProcessor.from_pretrained(name, **options)
            model, report = transformers.AutoModel.from_pretrained(
                name, dtype=torch.float32, weights_only=True, output_loading_info=True, **options
            )
        except Exception as error:  # each file format and the hub raise errors of their own
            raise WeightsError(f"cannot load {name}: {first_line(error)}. {FIX}") from error
        if missing := sorted(key for key in report["missing_keys"] if not any(part in key for part in _UNUSED)):
            raise WeightsError(f"{name} lacks {len(missing)} of its model's weights, such as {missing[0]}. {FIX}")
        if model.main_input_name != "pixel_values":
            raise WeightsError(f"{name} is a {type(model).__name__}, not a vision backbone.")
        if getattr(model.config, "mask_ratio", 0):
            model.config.mask_ratio = 0.0  # a masked autoencoder would hide random patches
        self._model, self._name, self._pooling = model.to(device).eval(), name, pooling

    def transform(self, image: Image) -> Tensor:
        return self._processor(images=image, return_tensors="pt")["pixel_values"][0]

    def encode_images(self, pixels: Tensor) -> Tensor:
        states = self._model(pixel_values=pixels).last_hidden_state
        if states.ndim == 4:  # a convolutional feature map
            states, special = states.flatten(2).transpose(1, 2), 0
        else:
            special = self._special_tokens()
        if self._pooling == "patch_mean":
            return states[:, special:].mean(dim=1)
        if not special:
            raise WeightsError(f"{self._name} has no class token. Set `pooling: patch_mean`.")
        return states[:, 0]

    def _special_tokens(self) -> int:
        """How many class, distillation and register tokens stand before the patches."""
        names = ("cls_token", "class_embedding", "distillation_token", "register_tokens")
        tokens = [value for key, value in self._model.named_parameters() if key.rpartition(".")[2] in names]
        return sum(value.numel() // value.shape[-1] for value in tokens)
