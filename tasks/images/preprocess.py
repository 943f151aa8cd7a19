"""How an image becomes a model's input: resize, crop the centre, and normalise."""

import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

if TYPE_CHECKING:
    from torch import Tensor

Channels = tuple[float, float, float]

IMAGENET_MEAN: Channels = (0.485, 0.456, 0.406)
IMAGENET_STD: Channels = (0.229, 0.224, 0.225)
INTERPOLATIONS = {"bicubic": Image.Resampling.BICUBIC, "bilinear": Image.Resampling.BILINEAR}
ESSENTIALS = ("resize", "crop", "mean", "std")  # the fields of a `Preprocess` that differ most between models

_MOST_OBLONG = 16

warnings.filterwarnings("ignore", message="The given NumPy array is not writable")  # torch only reads it


def is_oblong(width: int, height: int) -> bool:
    """Return whether an image is so elongated that resizing all of it by its short side could use too much memory."""
    return max(width, height) > _MOST_OBLONG * min(width, height)


@dataclass(frozen=True)
class Preprocess:
    """A preprocessing recipe. It is plain data, so a process can follow it without loading the model.

    Attributes:
        resize: The length of the short side after resizing, or of both sides with `squash`.
        crop: The side of the central square that is kept.
        squash: Whether the image is resized to a square, ignoring its aspect ratio.
        mean: The mean to subtract from each channel, on a scale from 0 to 1.
        std: The standard deviation to divide each channel by, on the same scale.
        interpolation: `bicubic` or `bilinear`, both antialiased.
        round_down: Whether a crop offset that falls between two pixels is rounded down, as in transformers. Otherwise
            it is rounded to the even pixel, as in torchvision.
        by_torch: Whether to resize with torch's filter for bytes, as transformers does, rather than with PIL's. It is
            several times quicker, and its values differ by a grey level or so.
    """

    resize: int = 224
    crop: int = 224
    squash: bool = False
    mean: Channels = IMAGENET_MEAN
    std: Channels = IMAGENET_STD
    interpolation: str = "bicubic"
    round_down: bool = False
    by_torch: bool = False

    def canonical(self) -> Self:
        """Return the same recipe, without `round_down` if no offset can fall between two pixels."""
        return replace(self, round_down=False) if self.squash and (self.resize - self.crop) % 2 == 0 else self

    def levels(self, image: Image.Image) -> NDArray[np.uint8]:
        """Resize and crop an RGB image, and return its `(crop, crop, 3)` grey levels from 0 to 255."""
        short, to_pixel = min(image.size), int if self.round_down else round
        width, height = (self.resize if self.squash else self.resize * side // short for side in image.size)
        left, top = to_pixel((width - self.crop) / 2), to_pixel((height - self.crop) / 2)
        right, bottom, method = left + self.crop, top + self.crop, INTERPOLATIONS[self.interpolation]
        if is_oblong(width, height):  # resize only the part that is kept
            x, y = image.width / width, image.height / height
            part = (left * x, top * y, min(right * x, image.width), min(bottom * y, image.height))
            return np.asarray(image.resize((self.crop, self.crop), method, box=part))
        if not self.by_torch:
            return np.asarray(image.resize((width, height), method).crop((left, top, right, bottom)))
        import torch

        whole = torch.from_numpy(np.asarray(image))[None].permute(0, 3, 1, 2)
        resized = torch.nn.functional.interpolate(whole, (height, width), mode=self.interpolation, antialias=True)
        return resized[0, :, top:bottom, left:right].permute(1, 2, 0).contiguous().numpy()

    def normalise(self, levels: "Tensor") -> "Tensor":
        """Convert `(..., crop, crop, 3)` grey levels to a model's `(..., 3, crop, crop)` float32 inputs."""
        values = levels.movedim(-1, -3).contiguous().float()
        mean, std = values.new_tensor([self.mean, self.std])[..., None, None]
        return values.div_(255).sub_(mean).div_(std)
