"""Fast implementations of a preprocessing recipe. Images stay in uint8 on the CPU, and the device normalises them.

A "level" is a pixel value on the scale from 0 to 255.
"""

import warnings
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from tasks.images.preprocess import Preprocess, is_oblong

MOST_PIXELS = 1 << 25  # the largest image that is copied out of PIL at full size, or decoded on the GPU

warnings.filterwarnings("ignore", message="The given NumPy array is not writable")  # it is only read


class Levels(NamedTuple):
    """An image as `(height, width, 4)` uint8 `values`, and whether it is already resized and cropped.

    PIL stores a pixel in four bytes, and torch resizes four channels at a time. Packing them into three would only cost
    time.
    """

    values: NDArray[np.uint8]
    is_resized: bool


def levels_to_send(recipe: Preprocess, image: Image.Image) -> Levels:
    """Resize an RGB image on the CPU with torch's uint8 filter, or leave a small image for the device to enlarge.

    torch's filter is several times quicker than PIL's. Its weights are coarser, so a few values in a thousand differ
    from PIL's by one grey level. Models are most sensitive to that in enlarged images, so those are left to the device,
    which resizes more exactly.
    """
    pixels = image.width * image.height
    if is_oblong(*image.size) or pixels > MOST_PIXELS:
        return Levels(_bytes_of(recipe.resize_and_crop(image)), is_resized=True)
    if pixels <= recipe.crop**2 and not recipe.by_torch:
        return Levels(_bytes_of(image), is_resized=False)
    width, height, left, top = recipe.layout(*image.size)
    levels = torch.from_numpy(_bytes_of(image))[None].permute(0, 3, 1, 2)
    if _resizes_height_first(recipe, *image.size):
        levels = interpolate(levels, (height, image.width), mode=recipe.interpolation, antialias=True)
    resized = interpolate(levels, (height, width), mode=recipe.interpolation, antialias=True)[0].permute(1, 2, 0)
    return Levels(resized.numpy()[top : top + recipe.crop, left : left + recipe.crop], is_resized=True)


def resize_on_device(recipe: Preprocess, images: Tensor) -> Tensor:
    """Resize and crop `(n, 3, height, width)` bytes into `(n, 3, crop, crop)` levels from 0 to 255.

    Like the models' own libraries, this resizes one axis at a time, and rounds to whole levels after each axis.
    """
    old_height, old_width = images.shape[2:]
    width, height, left, top = recipe.layout(old_width, old_height)
    halfway = (height, old_width) if _resizes_height_first(recipe, old_width, old_height) else (old_height, width)
    levels = images.float()
    for size in (halfway, (height, width)):
        levels = interpolate(levels, size, mode=recipe.interpolation, antialias=True).add_(0.5).floor_().clamp_(0, 255)
    return levels[..., top : top + recipe.crop, left : left + recipe.crop]


def normalise(recipe: Preprocess, levels: Tensor) -> Tensor:
    """Convert `(n, 3, crop, crop)` levels from 0 to 255 to a tower's float32 inputs. `levels` may be overwritten."""
    levels = levels.to(torch.float32, memory_format=torch.contiguous_format)
    mean, std = 255 * levels.new_tensor([recipe.mean, recipe.std])[..., None, None]
    return levels.sub_(mean).div_(std).contiguous()


def _resizes_height_first(recipe: Preprocess, width: int, height: int) -> bool:
    """Return whether the model's own library resizes the height of an image of this size before its width.

    The order changes values by several grey levels. torch and older releases of PIL always resize the width first.
    Newer releases of PIL start with the height if it shrinks much more than the width.
    """
    new_width, new_height, _, _ = recipe.layout(width, height)
    loses_height = height - new_height > max(2 * (width - new_width), 0)
    return loses_height and not recipe.by_torch and _pil_reorders()


@cache
def _pil_reorders() -> bool:
    """Return whether the installed PIL resizes the height of a tall image first."""
    tall = Image.fromarray(np.random.RandomState(0).randint(256, size=(64, 12), dtype=np.uint8))
    return tall.resize((8, 8)).tobytes() != tall.resize((8, 64)).resize((8, 8)).tobytes()


def _bytes_of(image: Image.Image) -> NDArray[np.uint8]:
    return np.frombuffer(image.tobytes("raw", "RGBX"), np.uint8).reshape(image.height, image.width, 4)
