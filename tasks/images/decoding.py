"""From the bytes of an image file to RGB pixels, or to the reason why there are none.

Pixels are taken as they are stored. As in the encoders' own libraries, EXIF rotation and colour profiles are not
applied, and an alpha channel is dropped.
"""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, UnidentifiedImageError

from tasks.errors import first_line
from tasks.images.jpeg import ordinary_jpeg

MAX_PIXELS = 150_000_000

# EPS is left out, because PIL reads it by running another program on it.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".jp2", ".ppm", ".pgm")

# PIL's warning is for images that MAX_PIXELS allows, and a damaged EXIF block is of no concern.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")


class BadImageError(Exception):
    """The message completes a sentence that starts with the image's name."""


def decode(file: bytes) -> Image.Image:
    """The first frame, in 8-bit RGB.

    Raises:
        BadImageError: If the file is no image, is damaged, or is too large.
    """
    if (size := ordinary_jpeg(file)) and size.width * size.height <= MAX_PIXELS:
        with suppress(ValueError, OSError):  # the same decoder, without PIL's slow reading of the header
            return Image.frombytes("RGB", size, file, "jpeg", "RGB", "")
    with _opened(file) as image:
        return (_eight_bits(image) if image.mode[0] in "IF" else image).convert("RGB")


def flaw_of(file: bytes, *, thorough: bool) -> str | None:
    """Why an image cannot be used. Unless `thorough`, damage inside a whole JPEG or PNG may be missed."""
    if not thorough and (size := ordinary_jpeg(file)) and size.width * size.height <= MAX_PIXELS:
        return None
    try:
        with _opened(file) as image:
            if not thorough and image.format == "PNG" and _checksums_hold(file):
                return None
            image.draft(None, (1, 1))  # a JPEG is still read to its end, but at an eighth of its size
            image.load()
    except BadImageError as error:
        return str(error)
    return None


@contextmanager
def _opened(file: bytes) -> Iterator[Image.Image]:
    too_large = f"is too large (the limit is {MAX_PIXELS:,} pixels)"
    try:
        Image.init()
        image = Image.open(io.BytesIO(file), formats=[name for name in _FORMATS if name in Image.OPEN])
        if image.width * image.height > MAX_PIXELS:
            raise BadImageError(too_large)
        yield image
    except BadImageError:
        raise
    except Image.DecompressionBombError:
        raise BadImageError(too_large) from None
    except UnidentifiedImageError:
        raise BadImageError("is not an image of a known format" if file else "is empty") from None
    except Exception as error:  # each of PIL's decoders raises errors of its own
        raise BadImageError(f"is unreadable ({first_line(error)})") from None


def _checksums_hold(png: bytes) -> bool:
    try:
        with _opened(png) as image:
            image.verify()
    except BadImageError:
        return False
    return True


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scale a deep grey image, which `convert` would clip to white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    # 32-bit pixels have no agreed range, so theirs is taken to be the least usual one that holds them.
    white = 65535 if ";16" in image.mode else next((top for top in (1, 255) if values.max() <= top), 65535)
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
