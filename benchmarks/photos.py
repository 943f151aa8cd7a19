"""Seeded JPEG files with the size, and roughly the spectrum and weight, of photographs from the web."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

_DISTINCT = 256


def write_photos(folder: Path, count: int) -> list[Path]:
    """Files of about 520 x 390 pixels. No two have the same bytes, though their pictures repeat."""
    pictures = [picture(seed) for seed in range(min(count, _DISTINCT))]
    paths = [folder / f"{number}.jpg" for number in range(count)]
    for number, path in enumerate(paths):
        path.write_bytes(numbered(pictures[number % _DISTINCT], number))
    return paths


def numbered(jpeg: bytes, number: int) -> bytes:
    """The same picture in other bytes: a comment follows the JFIF header."""
    return jpeg[:20] + b"\xff\xfe\x00\x0a%08d" % number + jpeg[20:]


def picture(seed: int) -> bytes:
    random = np.random.default_rng(seed)
    size = (int(random.integers(460, 580)), int(random.integers(340, 440)))

    def octave(side: int, channels: int) -> np.ndarray:
        noise = random.integers(0, 256, (side, side, channels), dtype=np.uint8).squeeze()
        return np.atleast_3d(Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)) - 128.0

    values = 128 + 0.5 * octave(4, 3) + 0.3 * octave(16, 3) + 0.2 * octave(64, 1) + 0.12 * octave(256, 1)
    file = io.BytesIO()
    Image.fromarray(values.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=88)
    return file.getvalue()
