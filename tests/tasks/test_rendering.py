"""Images come out as a viewer shows them."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from tasks.images import decoding
from tasks.images.decoding import decode
from tests.support.synthetic import file_of, make_image

RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def oriented(kind, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    return file_of(make_image(0, (40, 64)), kind, exif=exif)


def drawing(mode):
    """A black square on a transparent ground that is black too."""
    (image := Image.new("RGBA", (8, 8))).paste((0, 0, 0, 255), (2, 2, 6, 6))
    return image.convert(mode)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(kind, orientation):
    file = oriented(kind, orientation)
    shown = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")
    assert decode(file).size == ((40, 64) if orientation < 5 else (64, 40))
    assert decode(file).tobytes() == shown.tobytes()


def test_a_damaged_exif_block_is_ignored():
    assert decode(file_of(make_image(0), "JPEG", exif=b"Exif\0\0rubbish")).size == (40, 48)


@pytest.mark.parametrize(("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("RGBA", "GIF")])
def test_transparency_is_laid_on_white(mode, kind):
    image = decode(file_of(drawing(mode), kind))
    assert image.getpixel((0, 0)) == (255, 255, 255) and image.getpixel((3, 3)) == (0, 0, 0)


@pytest.mark.parametrize(
    "values",
    [
        (RAMP * 4095).astype(np.uint16),
        (32000 + RAMP * 2000).astype(np.uint16),
        (RAMP * 3000 - 1000).astype(np.int32),
        (RAMP * 1e-3).astype(np.float32),
        (RAMP * 1e6).astype(np.float32),
    ],
)
def test_a_deep_image_that_uses_little_of_its_range_is_stretched(values):
    shown = np.asarray(decode(file_of(Image.fromarray(values), "TIFF")))
    np.testing.assert_allclose(shown[..., 0], RAMP * 255, atol=1)


def test_a_hot_pixel_does_not_keep_an_image_dark():
    (values := (np.tile(RAMP, (4, 4)) * 4095).astype(np.uint16))[5, 5] = 65535
    assert np.asarray(decode(file_of(Image.fromarray(values)))).mean() == pytest.approx(127.5, abs=1)


def test_twelve_bits_in_a_colour_png_are_stretched():
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    rows = b"".join(b"\0" + np.repeat(row * 4095, 3).astype(">u2").tobytes() for row in RAMP)
    parts = [(b"IHDR", struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0)), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    assert decode(b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*part) for part in parts)).getextrema() == ((0, 255),) * 3


def test_megabytes_of_metadata_are_no_flaw():
    (notes := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "<history/>" * 500_000, zip=True)
    file = file_of(make_image(0), pnginfo=notes, icc_profile=bytes(3 << 20))
    assert decode(file).tobytes() == make_image(0).tobytes()


@pytest.mark.parametrize("thorough", [False, True])
def test_a_file_has_quirks_exactly_if_its_picture_is_not_its_stored_pixels(thorough):
    files = [oriented(kind, turn) for kind in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF") for turn in (1, 3, 6)]
    files += [file_of(drawing(mode)) for mode in ("RGBA", "LA", "P", "RGB")]
    files += [file_of(make_image(0).convert("RGBA")), file_of(make_image(0).convert("CMYK"), "JPEG")]
    files += [file_of(Image.fromarray((RAMP * top).astype(np.uint16))) for top in (4095, 60000)]
    differs = [decode(file).tobytes() != decode(file, decoding.Rendering(as_stored=True)).tobytes() for file in files]
    assert [bool(decoding.examine(file, thorough=thorough)[1]) for file in files] == differs
    assert 8 < sum(differs) < len(files) - 8
