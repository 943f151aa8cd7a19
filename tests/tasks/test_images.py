import io
import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

from tasks.images.decoding import BadImageError, decode, examine
from tasks.images.preprocess import IMAGENET_MEAN, IMAGENET_STD, Preprocess
from tests.support.synthetic import file_of, make_image

COLOUR = make_image(0, (64, 48))
GREY = COLOUR.convert("L")
JPEG = file_of(COLOUR, "JPEG")


def flaw_of(file, *, thorough):
    return examine(file, thorough=thorough)[0]


def png_claiming(width, height):
    png = file_of(GREY)
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("image", "kind", "looks"),
    [
        (GREY, "JPEG", GREY),
        (GREY.convert("LA"), "PNG", GREY),
        (COLOUR.quantize(256), "GIF", COLOUR),
        (COLOUR.convert("RGBA"), "WEBP", COLOUR),
        (COLOUR.convert("CMYK"), "JPEG", COLOUR),
        (Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), "PNG", GREY),
        (Image.fromarray((np.asarray(GREY, np.uint16) * 257).astype(">u2")), "TIFF", GREY),
        (Image.fromarray(np.asarray(GREY).astype(np.float32) / 255), "TIFF", GREY),
        (GREY.convert("I"), "TIFF", GREY),
    ],
)
def test_every_kind_of_pixel_looks_as_it_should(image, kind, looks):
    found = decode(file := file_of(image, kind))
    assert found.mode == "RGB" and abs(np.asarray(found, float) - np.asarray(looks.convert("RGB"))).mean() < 6
    assert flaw_of(file, thorough=False) is flaw_of(file, thorough=True) is None


@pytest.mark.parametrize(
    ("file", "flaw"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>", "is not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is not an image"),
        (JPEG[:-200], "is unreadable"),
        (file_of(COLOUR)[:-200], "is unreadable"),
        (png_claiming(13_000, 13_000), "is too large"),
        (png_claiming(10**6, 10**6), "is too large"),
    ],
)
def test_flaws_show_without_decoding_every_image(file, flaw):
    assert flaw in flaw_of(file, thorough=False)
    with pytest.raises(BadImageError, match=flaw):
        decode(file)


@pytest.mark.parametrize(
    "file",
    [
        file_of(GREY, "JPEG"),
        file_of(COLOUR, "JPEG", progressive=True, comment=b"\xff\xc0" * 99),
        file_of(COLOUR.convert("CMYK"), "JPEG"),
        file_of(COLOUR, "JPEG", keep_rgb=True),
        JPEG + b"a trailer",
    ],
)
def test_any_jpeg_gives_pils_pixels(file):
    assert decode(file).tobytes() == Image.open(io.BytesIO(file)).convert("RGB").tobytes()
    assert flaw_of(file, thorough=False) is None


@given(st.sampled_from([JPEG, file_of(COLOUR)]), st.integers(0, 700), st.binary(max_size=6))
def test_a_thorough_check_foretells_decoding(file, place, junk):
    damaged = file[:place] + junk + file[place + 2 :]
    flaw_of(damaged, thorough=False)
    if flaw_of(damaged, thorough=True):
        with pytest.raises(BadImageError):
            decode(damaged)
    else:
        assert decode(damaged).mode == "RGB"


@given(st.integers(1, 300), st.integers(1, 300), st.integers(24, 40), st.booleans())
def test_the_recipe_is_torchvisions(width, height, resize, squash):
    steps = [transforms.Resize((resize, resize) if squash else resize, transforms.InterpolationMode.BICUBIC)]
    steps += [transforms.CenterCrop(24), transforms.ToTensor(), transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)]
    image, oblong = make_image(1, (width, height)), max(width, height) > 15 * min(width, height)
    recipe = Preprocess(resize, 24, squash)
    found = recipe.normalise(torch.from_numpy(recipe.levels(image))).numpy()
    np.testing.assert_allclose(found, transforms.Compose(steps)(image), atol=0.04 if oblong else 1e-6)
