"""The table of weightings: the rules for how much each training image counts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WeightingEntry:
    """Where a weighting's function is. If it is `aligned`, it also takes similarities to prompts and a temperature."""

    code: str
    aligned: bool = False


WEIGHTINGS = {
    "alignment": WeightingEntry("tasks.fitting.sample_weights:alignment", aligned=True),
    "uniform": WeightingEntry("tasks.fitting.sample_weights:uniform"),
    "sample": WeightingEntry("tasks.fitting.sample_weights:sample"),
}


def is_aligned(weighting: str | None) -> bool:
    """Return whether a weighting's weights come from the images' similarity to their prompts."""
    return weighting in WEIGHTINGS and WEIGHTINGS[weighting].aligned
