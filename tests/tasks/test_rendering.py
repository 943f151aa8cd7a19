"""Images come out as a viewer shows them."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from tasks.images import decoding
from tasks.images.decoding import PixelRange, Rendering, covering_range, decode, examine, without_outliers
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
    ("values", "scale"),
    [
        ((RAMP * 4000).astype(np.uint16), (0, 4095)),
        ((RAMP * 60000).astype(np.uint16), (0, 65535)),
        ((32000 + RAMP * 2000).astype(np.uint16), (31744, 34816)),
        ((RAMP * 3000 - 1000).astype(np.int32), (-2048, 2048)),
        ((RAMP * 0.9).astype(np.float32), (0, 1)),
        ((RAMP * 1e-3).astype(np.float32), (0, 2**-9)),
        ((RAMP * 1e6).astype(np.float32), (0, 2**20 - 1)),
    ],
)
def test_a_deep_image_goes_through_a_round_range_that_holds_it(values, scale):
    file = file_of(Image.fromarray(values), "TIFF")
    assert covering_range([examine(file, thorough=False)[2]]) == scale
    shown = np.asarray(decode(file, Rendering(pixel_range=PixelRange(*scale))))
    np.testing.assert_allclose(shown[..., 0], (values - float(scale[0])) * 255 / (scale[1] - scale[0]), atol=0.501)


def test_stray_pixels_and_missing_values_do_not_widen_a_range():
    values = (np.tile(RAMP, (4, 4)) * 4095).astype(np.float32)
    values[5, 5:9] = 65535, -9999, np.nan, np.inf
    file = file_of(Image.fromarray(values), "TIFF")
    assert examine(file, thorough=False)[2] == (0, 4095)
    assert np.asarray(decode(file))[5, 5:9, 0].tolist() == [255, 0, 0, 255]


def colour_png(values):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    parts = [(b"IHDR", struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0)), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*part) for part in parts)


def colour_tiff(values, order, compression):
    strip = values.astype(f"{order}u2").tobytes()
    strip = zlib.compress(strip) if compression == 8 else strip
    tags = {256: 16, 257: 16, 258: 16, 259: compression, 262: 2, 273: 122, 277: 3, 278: 16, 279: len(strip)}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    return {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HIH", 42, 8, len(tags)) + entries + bytes(4) + strip


@pytest.mark.parametrize("tiff", [None, ("<", 1), (">", 1), ("<", 8), (">", 8)])
def test_all_sixteen_bits_of_a_colour_image_are_read(tiff):
    values = np.stack([RAMP * 1020, RAMP.T * 700, 300 - RAMP * 300], axis=-1).round()
    file = colour_tiff(values, *tiff) if tiff else colour_png(values)
    assert examine(file, thorough=False)[2] == (0, 1016)
    np.testing.assert_allclose(decode(file, Rendering(pixel_range=PixelRange(0, 1020))), values / 4, atol=0.501)
    np.testing.assert_array_equal(decode(file, Rendering(as_stored=True)), values // 256)


def test_megabytes_of_metadata_are_no_flaw():
    (notes := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "<history/>" * 500_000, zip=True)
    file = file_of(make_image(0), pnginfo=notes, icc_profile=bytes(3 << 20))
    assert decode(file).tobytes() == make_image(0).tobytes()


@pytest.mark.parametrize("thorough", [False, True])
def test_a_file_has_quirks_exactly_if_its_picture_is_not_its_stored_pixels(thorough):
    files = [oriented(kind, turn) for kind in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF") for turn in (1, 3, 6)]
    files += [file_of(drawing(mode)) for mode in ("RGBA", "LA", "P", "RGB")]
    files += [file_of(make_image(0).convert("RGBA")), file_of(make_image(0).convert("CMYK"), "JPEG")]
    files += [file_of(Image.fromarray((RAMP * top).astype(np.uint16))) for top in (1000, 4095)]
    differs = [decode(file).tobytes() != decode(file, decoding.Rendering(as_stored=True)).tobytes() for file in files]
    assert [bool(decoding.examine(file, thorough=thorough)[1]) for file in files] == differs
    assert 8 < sum(differs) < len(files) - 8


def test_a_faulty_frame_does_not_set_the_scale_but_a_brighter_kind_of_image_does():
    usual = [PixelRange(50, 1000)] * 40
    assert covering_range(without_outliers([*usual, PixelRange(0, 65535)])) == (0, 1023)
    assert covering_range(without_outliers(usual + [PixelRange(0, 60000)] * 10)) == (0, 65535)
