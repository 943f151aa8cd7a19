"""Choosing how a dataset's image files are shown to a model, and giving each image its key in the embedding cache."""

from dataclasses import replace

from orchestrator.cache.keys import digest_of
from orchestrator.sources.dataset import Dataset
from tasks.datasets.labels import SPLITS, Split
from tasks.errors import InputError, counted, first_few
from tasks.images.deep import PixelRange, covering_range, without_outliers
from tasks.images.rendering import Quirk, Rendering

_MOST_LOST = 0.1  # the share of a split's deep images that a chosen scale may lose; a few may be blank or faulty


def image_key(content: str, quirks: Quirk, rendering: Rendering) -> str:
    """Return an image's key in the embedding cache: its `content` hash, with any effect that `rendering` has."""
    effect = rendering.effect_on(quirks)
    return digest_of([content, effect]) if effect else content


def deep_ranges(dataset: Dataset, split: Split | None = None) -> list[tuple[str, PixelRange]]:
    """Return the name and the range of values of each image that has more than 8 bits, in one split or in all."""
    rows = dataset.labels.rows(split).tolist() if split else range(len(dataset.digests))
    ranges = ((row, dataset.facts[dataset.digests[row]].pixel_range) for row in rows)
    return [(dataset.manifest.images[row], values) for row, values in ranges if values]


def rendering_for(dataset: Dataset, asked: Rendering) -> Rendering:
    """Return the rendering that was `asked` for, with the one scale for the dataset's deep images if it needs one.

    The scale suits the training images. If orch makes the split, it suits them all, so that every seed shares it.

    Raises:
        InputError: If the scale loses many images of a split.
    """
    if asked.as_stored or asked.pixel_range or not (deep := deep_ranges(dataset)):
        return asked
    fitted = dataset.originals()[0]
    trained = deep_ranges(fitted, None if fitted.manifest.made_split else "train") or deep
    scale = covering_range(without_outliers([values for _, values in trained]))
    for split in SPLITS:
        ranges = deep_ranges(dataset, split)
        lost = [f"{name} has {values}" for name, values in ranges if scale.loses(values)]
        if len(lost) > _MOST_LOST * len(ranges):
            raise InputError(
                f"dataset {dataset.name!r}: its images of more than 8 bits share one scale, {scale}, which leaves "
                f"{counted(len(lost), f'{split} image')} black or mostly cut off. Convert the images to the same "
                "units, or give the values for black and white in the model's entry, as in `preprocess: "
                f"{{pixel_range: {covering_range([values for _, values in deep])}}}`:{first_few(lost, limit=5)}"
            )
    return replace(asked, pixel_range=scale)


def as_stored_warnings(dataset: Dataset, rendering: Rendering) -> list[str]:
    """Return a warning if `as_stored` scales deep images by the range of a type of which they use little."""
    if not rendering.as_stored or not (deep := [values for _, values in deep_ranges(dataset)]):
        return []
    low, high = scale = covering_range(deep)
    if low == 0 and any(white / 4 < high <= white for white in (1, 255, 65535)):
        return []
    return [
        f"dataset {dataset.name!r} has {counted(len(deep), 'image')} of more than 8 bits with values in {scale}. "
        "`as_stored` leaves them nearly black or flat."
    ]
