"""Decoding the bytes of an image file to RGB pixels, or explaining why the file cannot be decoded."""

import io
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from PIL import Image, PngImagePlugin, UnidentifiedImageError

from tasks.errors import first_line
from tasks.images.rendering import PixelRange, Quirk, Rendering, deep_values, is_deep, range_of, turn_of

Input = NDArray[Any] | str  # an image that is ready for a model, or the reason why it could not be decoded

MAX_PIXELS = 150_000_000

# EPS is left out, because PIL reads it by running another program on it.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".jp2", ".ppm", ".pgm")
_JPEG_END = b"\xff\xd9"
_HEIC = re.compile(rb"(?s).{4}ftyp(hei[cxms]|hev[cx]|m[is]f1)")

# Editors leave megabytes of history in a PNG. PIL's own limit on one block of metadata is a megabyte.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = 256 << 20

# PIL warns about large images that MAX_PIXELS allows, and about damaged EXIF blocks, which are harmless here.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")


class BadImageError(Exception):
    """An image file cannot be used. The message completes a sentence that starts with the image's name."""


def decode(file: bytes, rendering: Rendering = Rendering()) -> Image.Image:  # noqa: B008 - it is immutable
    """Decode the first frame of an image file to 8-bit RGB. Colour profiles are not applied.

    Raises:
        BadImageError: If the file is not an image, is damaged, or is too large.
    """
    with _opened(file) as image:
        return rendering.apply(image)[0]


def model_input(file: bytes, rendering: Rendering, prepare: Callable[[Image.Image], NDArray[Any]]) -> Input:
    """Decode an image file and `prepare` it for a model, or return the reason why it cannot be decoded."""
    try:
        return prepare(decode(file, rendering))
    except BadImageError as error:
        return str(error)


def examine(file: bytes, *, thorough: bool) -> tuple[str | None, Quirk, PixelRange | None]:
    """Check an image file.

    Unless `thorough`, damage inside a JPEG or PNG that is not truncated may be missed.

    Returns:
        The reason why the image cannot be used, or None if it can; the ways in which the displayed picture differs
            from the stored pixels; and the range of its values, if it is deep.
    """
    try:
        with _opened(file) as image:
            if not thorough and _looks_intact(image, file):
                return None, Quirk.NONE if turn_of(image.info.get("exif")) is None else Quirk.TURNED, None
            image.draft(None, (1, 1))  # a JPEG is still read to its end, but at an eighth of its size
            quirks = Rendering(pixel_range=PixelRange(0, 1)).apply(image)[1]  # any range shows the quirks
        if Quirk.DEEP not in quirks:
            return None, quirks, None
        with _opened(file) as image:
            return None, quirks, range_of(deep_values(image))
    except BadImageError as error:
        return str(error), Quirk.NONE, None


def is_image(path: Path) -> bool:
    """Return whether a file is meant to be an image, judging by its suffix or else by its header."""
    if path.name.lower().endswith((*SUFFIXES, ".heic", ".heif")):
        return True
    with suppress(Exception):  # a file that cannot be opened, for any reason, is not an image
        if path.is_file():
            with path.open("rb") as file:
                return bool(_HEIC.match(file.read(12)) or Image.open(file, formats=_FORMATS))
    return False


@contextmanager
def _opened(file: bytes) -> Iterator[Image.Image]:
    too_large = f"is too large (the limit is {MAX_PIXELS:,} pixels)"
    try:
        image = Image.open(io.BytesIO(file), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise BadImageError(too_large)
        yield image
    except BadImageError:
        raise
    except Image.DecompressionBombError:
        raise BadImageError(too_large) from None
    except UnidentifiedImageError:
        if _HEIC.match(file):
            raise BadImageError("is a HEIC image, which has to be converted to JPEG first") from None
        raise BadImageError("is not an image of a known format" if file else "is empty") from None
    except Exception as error:  # each of PIL's decoders raises errors of its own
        raise BadImageError(f"is unreadable ({first_line(error)})") from None


def _looks_intact(image: Image.Image, file: bytes) -> bool:
    """Return whether an opened file is a whole JPEG or PNG whose header shows all its quirks. This decodes nothing."""
    if image.format == "JPEG":
        return file.endswith(_JPEG_END)
    has_exif = b"eXIf" in file or b"Raw profile type exif" in file  # in a PNG, it may follow the pixels
    if image.format == "PNG" and not (has_exif or image.has_transparency_data or is_deep(image)):
        with suppress(BadImageError), _opened(file) as copy:
            copy.verify()  # the checksums
            return True
    return False


def thumbnail(file: bytes, side: int = 160) -> bytes:
    """Return an image as a JPEG file of at most `side` by `side` pixels, or raise a `BadImageError`."""
    (image := decode(file)).thumbnail((side, side))
    image.save(buffer := io.BytesIO(), "JPEG", quality=85)
    return buffer.getvalue()
