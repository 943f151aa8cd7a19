"""Choosing the one scale through which a dataset's deep images are shown to a model."""

from dataclasses import replace

from orchestrator.sources.images import ImageSet
from tasks.datasets.labels import SPLITS
from tasks.errors import InputError, counted, first_few
from tasks.images.deep import covering_range, without_outliers
from tasks.images.rendering import Rendering

_MOST_LOST = 0.1  # the share of a split's deep images that a chosen scale may lose; a few may be blank or faulty


def rendering_for(dataset: ImageSet, asked: Rendering) -> Rendering:
    """Return a model's rendering for a dataset: the one that was `asked` for, with a pixel range if it needs one.

    Raises:
        InputError: If the range that suits the training images loses many images of a split.
    """
    if asked.as_stored or asked.pixel_range or not any(dataset.ranges):
        return asked
    deep = [values for values in dataset.ranges if values]
    scale = covering_range(without_outliers(dataset.training_ranges() or deep))
    for split in SPLITS:
        ranges = {
            dataset.manifest.images[r]: values for r in dataset.labels.rows(split) if (values := dataset.ranges[r])
        }
        lost = [f"{name} has {values}" for name, values in ranges.items() if scale.loses(values)]
        if len(lost) > _MOST_LOST * len(ranges):
            raise InputError(
                f"dataset {dataset.name!r}: its images of more than 8 bits share one scale, {scale}, which leaves "
                f"{counted(len(lost), f'{split} image')} black or mostly cut off. Convert the images to the same "
                "units, or give the values for black and white in the model's entry, as in "
                f"`preprocess: {{pixel_range: {covering_range(deep)}}}`:{first_few(lost, limit=5)}"
            )
    return replace(asked, pixel_range=scale)


def as_stored_warnings(dataset: ImageSet, rendering: Rendering) -> list[str]:
    """Return a warning if `as_stored` scales deep images by the range of a type of which they use little."""
    if not rendering.as_stored or not (deep := [values for values in dataset.ranges if values]):
        return []
    low, high = scale = covering_range(deep)
    if low == 0 and any(white / 4 < high <= white for white in (1, 255, 65535)):
        return []
    return [
        f"dataset {dataset.name!r} has {counted(len(deep), 'image')} of more than 8 bits with values in {scale}. "
        "`as_stored` leaves them nearly black or flat."
    ]
