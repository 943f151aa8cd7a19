"""Decoding the bytes of an image file to the 8-bit picture that a viewer shows, or explaining why that fails.

This applies the EXIF orientation, puts a background behind transparent pixels, and scales deep images to 8 bits. All
deep images of a dataset go through one linear scale, its *pixel range*, so that a brighter image stays brighter.
"""

import io
import math
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import IntFlag
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from tasks.errors import first_line

_STRAY_PIXELS = 0.001  # the share of pixels to ignore at each end, as they may be sensor faults or a burnt-in mark
_STRAY_IMAGES, _OUTLYING = 0.05, 3  # so many images may lie over so many times the others' span beyond those
_NARROW = 1 / 8  # values that span less than this share of the brightest one get a range that does not start at 0
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}
WHITE = (1.0, 1.0, 1.0)

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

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


class PixelRange(NamedTuple):
    """The darkest and the brightest value of an image, or the values that a scale turns into black and white."""

    low: float
    high: float

    def loses(self, image: "PixelRange") -> bool:
        """Return whether this scale turns all of an image black, or cuts off more than half of its range."""
        if image.low == image.high:
            return not self.low <= image.low <= self.high
        shown = min(image.high, self.high) - max(image.low, self.low)
        return 2 * shown < image.high - image.low or 255 * (image.high - self.low) < self.high - self.low

    def __str__(self) -> str:
        return f"[{', '.join(np.format_float_positional(value, trim='-') for value in self)}]"


def is_deep(image: Image.Image) -> bool:
    """Return whether an image has more than 8 bits per channel.

    Call this before the image is loaded, because PIL keeps only the highest 8 bits of a colour image.
    """
    return image.mode[0] in "IF" or any(
        depth in str(tile[3]) for tile in getattr(image, "tile", ()) for depth in (";16B", ";16L", ";16N")
    )


def deep_values(image: Image.Image) -> NDArray[np.float64]:
    """Load a newly opened deep image, and return its `(height, width)` or `(height, width, 3)` stored values."""
    if image.mode[0] in "IF":
        return np.asarray(image, np.float64)
    low_bytes = _low_bytes(image) or image
    return 256 * np.asarray(image.convert("RGB"), np.float64) + np.asarray(low_bytes.convert("RGB"))


def range_of(values: NDArray[np.float64]) -> PixelRange:
    """Return the range of an image's finite values, without a few stray ones unless they are all that it shows."""
    if not (finite := values[np.isfinite(values)]).size:
        return PixelRange(0.0, 0.0)
    low, high = np.quantile(finite, [_STRAY_PIXELS, 1 - _STRAY_PIXELS], method="nearest").tolist()
    return PixelRange(low, high) if low < high else PixelRange(float(finite.min()), float(finite.max()))


def without_outliers(images: Collection[PixelRange]) -> list[PixelRange]:
    """Return the ranges without the few, if any, that reach so far that a scale for them would darken all others."""
    lows, highs = np.array(list(images)).T
    low, high = np.quantile(lows, _STRAY_IMAGES, method="lower"), np.quantile(highs, 1 - _STRAY_IMAGES, method="higher")
    reach = _OUTLYING * (high - low)
    return [image for image in images if low - reach <= image.low and image.high <= high + reach]


def covering_range(images: Collection[PixelRange]) -> PixelRange:
    """Return a round range that holds those of all the images, such as 0 to 4095 for a 12-bit camera.

    Its ends come from powers of two, so one more image seldom moves them, which would mean embedding all again.
    """
    low, high = min(image.low for image in images), max(image.high for image in images)
    if low >= 0 and (low == high or high - low >= _NARROW * high):
        top = _power_of_two(high)
        return PixelRange(0.0, top - 1 if top >= 256 and high <= top - 1 else top)
    step = _power_of_two(high - low) / 2
    first = math.floor(low / step)
    return PixelRange(step * first, step * max(math.ceil(high / step), first + 1))


def eight_bits(values: NDArray[np.float64], scale: PixelRange) -> Image.Image:
    """Return the picture in which the ends of `scale` are black and white. Values that are not numbers are black."""
    levels = (np.nan_to_num(values, nan=scale.low).clip(*scale) - scale.low) * (255 / (scale.high - scale.low))
    return Image.fromarray(levels.round().astype(np.uint8))


def _power_of_two(least: float) -> float:
    return 2.0 ** math.ceil(math.log2(least)) if least else 1.0


def _low_bytes(image: Image.Image) -> Image.Image | None:
    """Return the low 8 bits of a 16-bit colour image that is not loaded yet, or None if PIL cannot reach them.

    PIL keeps the high byte of each value. Told that the file has the other byte order, it keeps the low one.
    """
    assert isinstance(image, ImageFile.ImageFile) and image.fp is not None
    image.fp.seek(0)
    twin = Image.open(io.BytesIO(image.fp.read()))
    for place, tile in enumerate(twin.tile):
        layout, *others = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if not isinstance(layout, str) or not _DEEP_COLOUR.fullmatch(layout):
            return None
        swapped = layout[:-1] + _OTHER_BYTE_ORDER[layout[-1]]
        twin.tile[place] = tile._replace(args=(swapped, *others) if others else swapped)
    return twin


class Quirk(IntFlag):
    """The ways in which a displayed picture differs from its stored pixels. The file index stores these numbers."""

    NONE = 0
    TURNED = 1
    TRANSPARENT = 2
    DEEP = 8


@dataclass(frozen=True)
class Rendering:
    """The settings for converting a file's stored pixels to an RGB picture.

    Attributes:
        as_stored: Whether to use the stored pixels, ignoring orientation, transparency and `pixel_range`.
        background: The RGB colour that shows through transparent pixels, with each channel from 0 to 1.
        pixel_range: The values of deep images that become black and white. If it is None, each image gets a range of
            its own, which suits only a thumbnail.
    """

    as_stored: bool = False
    background: tuple[float, ...] = WHITE
    pixel_range: PixelRange | None = None

    def effect_on(self, quirks: Quirk) -> list[object]:
        """Return JSON values that identify how this rendering changes a file with these quirks; empty if unchanged."""
        if self.as_stored or not quirks:
            return []
        background = self.background if Quirk.TRANSPARENT in quirks else ()
        return [int(quirks), *background, *(self.pixel_range or () if Quirk.DEEP in quirks else ())]

    def apply(self, image: Image.Image) -> tuple[Image.Image, Quirk]:
        """Convert a newly opened image to 8-bit RGB. Return the result, and the quirks that were corrected."""
        values = deep_values(image) if is_deep(image) and not self.as_stored else None
        image.load()
        quirks, turn, is_grey = Quirk.NONE, turn_of(image.info.get("exif")), image.mode[0] in "IF"
        if self.as_stored:
            return (_scaled_by_type(image) if is_grey else image).convert("RGB"), quirks
        alpha = None
        if image.has_transparency_data and not is_grey:
            alpha = (image := image.convert("RGBA")).getchannel("A")
        if values is not None:
            image, quirks = eight_bits(values, self.pixel_range or covering_range([range_of(values)])), Quirk.DEEP
        image = image.convert("RGB")
        if alpha and alpha.getextrema() != (255, 255):
            ground = Image.new("RGB", image.size, tuple(round(255 * level) for level in self.background))
            image, quirks = Image.composite(image, ground, alpha), quirks | Quirk.TRANSPARENT
        return (image, quirks) if turn is None else (image.transpose(turn), quirks | Quirk.TURNED)


def turn_of(exif: bytes | None) -> Image.Transpose | None:
    """Return the rotation or flip that sets an image upright according to its EXIF block, or None if none is needed.

    A damaged block is ignored, as it is by image viewers.
    """
    if not exif:
        return None
    try:
        (tags := Image.Exif()).load(exif)
        return _TURNS.get(tags.get(ExifTags.Base.Orientation, 1))
    except Exception:  # PIL raises errors of many kinds
        return None


def _scaled_by_type(image: Image.Image) -> Image.Image:
    """Scale a deep grey image to 8 bits by the full range of its type. PIL's `convert` would clip it to white.

    32-bit pixels have no standard range, so the smallest of 1, 255 and 65535 that covers them is used.
    """
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    white = 65535 if ";16" in image.mode else next((top for top in (1, 255) if values.max() <= top), 65535)
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


class BadImageError(Exception):
    """An image file cannot be used. The message completes a sentence that starts with the image's name."""


def decode(file: bytes, rendering: Rendering = Rendering()) -> Image.Image:
    """Decode the first frame of an image file to 8-bit RGB. Colour profiles are not applied.

    Raises:
        BadImageError: If the file is not an image, is damaged, or is too large.
    """
    with _opened(file) as image:
        return rendering.apply(image)[0]


def model_input(file: bytes | None, rendering: Rendering, prepare: Callable[[Image.Image], NDArray[Any]]) -> Input:
    """Decode an image file and `prepare` it for a model, or return the reason why it cannot be decoded.

    `file` is None if it could not be read with the content that was hashed.
    """
    if file is None:
        return "changed or went away during the run, so run again"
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
