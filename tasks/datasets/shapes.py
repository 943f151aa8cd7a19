"""The `shapes` format: a synthetic dataset of seeded drawings of coloured and patterned figures, with unseen pairs."""

import hashlib
import io
from functools import partial
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from tasks.datasets.labels import DrawnImages, Manifest, Split
from tasks.datasets.records import RECORD, build_manifest, text_table
from tasks.datasets.spec import DatasetSpec

Field2d = NDArray[np.float64]

# Increase this whenever the drawing code changes: it is part of each image's identity in the caches.
_DRAWING_VERSION = 1
_SIZE = 224
_COLOURS = {"blue": (40, 80, 215), "green": (40, 165, 70), "red": (215, 45, 40)}
_PATTERNS = ("checkered", "dotted", "striped")
_FIGURES = ("circle", "cross", "ring", "square", "star", "triangle")


class ShapesSpec(DatasetSpec):
    """A synthetic dataset of six attributes and six figures.

    Of the 36 pairs, 24 are seen, 4 appear only in `val` and 8 only in `test`. In the splits where it appears, a pair
    has `images_per_pair` training images, half as many test images and a quarter as many validation images.

    `seed` chooses the drawings and that split. With `resplit`, it chooses only the split, of the drawings of seed 0.
    """

    images_per_pair: Annotated[int, Field(ge=1, le=10_000)] = 12

    def read(self) -> Manifest:
        seed = 0 if self.resplit or not isinstance(self.seed, int) else self.seed
        attrs = sorted([*_COLOURS, *_PATTERNS], key=lambda name: _uniform(f"{seed}/{name}")[0])
        figures = sorted(_FIGURES, key=lambda name: _uniform(f"{seed}/{name}")[0])
        # Holding out two diagonals of the shuffled grid leaves every concept four seen pairs.
        held_out = [(attr, figures[(row + shift) % 6]) for shift in (0, 1) for row, attr in enumerate(attrs)]
        seen = [(attr, figure) for attr in attrs for figure in figures if (attr, figure) not in held_out]
        layout: dict[Split, tuple[list[tuple[str, str]], int]] = {
            "train": (seen, self.images_per_pair),
            "val": (seen + held_out[:4], max(self.images_per_pair // 4, 1)),
            "test": (seen + held_out[4:], max(self.images_per_pair // 2, 1)),
        }
        rows = [(*pair, split, n) for split, (pairs, count) in layout.items() for pair in pairs for n in range(count)]
        records = (("", f"{split}/{attr}/{figure}/{n}.png", attr, figure, split) for attr, figure, split, n in rows)
        drawings = DrawnImages(partial(_recipe, seed), partial(_read, seed))
        return build_manifest("shapes", text_table(records, RECORD), drawings)

    def split_keys(self) -> list[str]:
        return [key for key in super().split_keys() if key != "seed" or self.split_seeds]


def _recipe(seed: int, name: str) -> str:
    return f"shapes/{_DRAWING_VERSION}/{seed}/{name}"


def _read(seed: int, name: str) -> bytes:
    from PIL import Image

    _, attr, figure, _ = name.split("/")
    file = io.BytesIO()
    Image.fromarray(_draw(attr, figure, _uniform(_recipe(seed, name)))).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _uniform(text: str) -> NDArray[np.float64]:
    """Return 16 pseudo-random numbers in [0, 1) that depend only on `text`.

    They come from a hash because, unlike a random generator, a hash gives the same numbers in every NumPy release.
    """
    return np.frombuffer(hashlib.sha256(text.encode()).digest(), dtype="<u2") / 65536


def _draw(attr: str, figure: str, randoms: NDArray[np.float64]) -> NDArray[np.uint8]:
    """Draw one `(_SIZE, _SIZE, 3)` RGB image. The 16 `randoms` set the figure's size, angle, position and shades."""
    radius, turn = _SIZE * (0.24 + 0.14 * randoms[0]), 2 * np.pi * randoms[1]
    centre = _SIZE * (0.42 + 0.16 * randoms[2:4])
    rows, columns = np.mgrid[:_SIZE, :_SIZE]
    plane = (columns - centre[0] + 1j * (rows - centre[1])) * np.exp(1j * turn) / radius
    background = 175 + 50 * randoms[4] + 24 * randoms[5:8]
    if attr in _COLOURS:
        paint = np.array(_COLOURS[attr]) + 60 * (randoms[8:11] - 0.5)
    else:
        period = 0.25 + 0.2 * randoms[11]
        ink = _coverage(_pattern(attr, plane.real / period, plane.imag / period) * period * radius)
        paint = ink * (15 + 70 * randoms[8:11]) + (1 - ink) * (120 + 60 * randoms[12:15])
    inside = _coverage(_outline(figure, plane.real, plane.imag) * radius)
    return (inside * paint + (1 - inside) * background).round().clip(0, 255).astype(np.uint8)


def _coverage(distance: Field2d) -> Field2d:
    """Return the `(H, W, 1)` fraction of each pixel inside an edge, given `(H, W)` signed distances in pixels."""
    return (0.5 - distance).clip(0, 1)[..., None]


def _outline(figure: str, x: Field2d, y: Field2d) -> Field2d:
    """Return the approximate signed distance from each point to a figure of radius 1. It is negative inside."""

    def edges(count: int) -> Field2d:
        angles = 2 * np.pi * np.arange(count) / count
        return np.sort(x[..., None] * np.cos(angles) + y[..., None] * np.sin(angles), axis=-1)

    long, short = np.maximum(abs(x), abs(y)), np.minimum(abs(x), abs(y))
    match figure:
        case "circle":
            return np.hypot(x, y) - 0.9
        case "ring":
            return abs(np.hypot(x, y) - 0.72) - 0.24
        case "square":
            return long - 0.75
        case "cross":
            return np.maximum(long - 0.95, short - 0.3)
        case "triangle":
            return edges(3)[..., -1] - 0.54
        case _:  # a star is the set of points that are on the inner side of at least four of a pentagon's edges
            return edges(5)[..., -2] - 0.34


def _pattern(name: str, x: Field2d, y: Field2d) -> Field2d:
    """Return the approximate signed distance from each point to the inked part of a pattern with period 1."""
    across, down = abs(x % 1 - 0.5), abs(y % 1 - 0.5)
    if name == "dotted":
        return np.hypot(across, down) - 0.27
    if name == "striped":
        return across - 0.25
    return np.sign((across - 0.25) * (down - 0.25)) * np.minimum(abs(across - 0.25), abs(down - 0.25))
