"""The table of weightings: the rules for how much each training image counts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WeightingEntry:
    """What planning and reports need to know of a weighting.

    Attributes:
        code: Where its function is. That takes the training points with equal weights, and returns their weights.
        reads: The names of the axes whose values the function gets as keyword arguments.
        aligned: Whether the function also gets each image's `similarities` to the prompt of its pair.
        reads_attrs: Whether the weights depend on the training images' attributes.
    """

    code: str
    reads: tuple[str, ...] = ()
    aligned: bool = False
    reads_attrs: bool = False


_MODULE = "tasks.fitting.sample_weights"
WEIGHTINGS = {
    "alignment": WeightingEntry(f"{_MODULE}:alignment", ("temperature",), aligned=True, reads_attrs=True),
    "uniform": WeightingEntry(f"{_MODULE}:uniform", reads_attrs=True),
    "sample": WeightingEntry(f"{_MODULE}:sample"),
    "class": WeightingEntry(f"{_MODULE}:by_class"),
    "afr": WeightingEntry(f"{_MODULE}:afr", ("afr_gamma", "linear_penalty")),
}


def is_aligned(weighting: str | None) -> bool:
    """Return whether a weighting's weights come from the images' similarity to their prompts."""
    return weighting in WEIGHTINGS and WEIGHTINGS[weighting].aligned
