"""The confidence interval of a mean over repeated random splits of one dataset."""

from collections.abc import Sequence

import numpy as np


def interval_over_splits(values: Sequence[float], test_ratio: float) -> tuple[float, float]:
    """Return the 95% interval of the mean of a metric, or of a difference, that has one value for each split.

    Splits share most of their images, so their values are correlated, and a plain t interval would be too narrow. This
    is the corrected one of Nadeau and Bengio (2003): with `J` splits, the variance of the mean is taken to be
    `(1 / J + test_ratio)` times the values' variance, where `test_ratio` is the ratio of test to training images.
    """
    from scipy.special import stdtrit

    mean, count = float(np.mean(values)), len(values)
    reach = float(stdtrit(count - 1, 0.975) * np.sqrt((1 / count + test_ratio) * np.var(values, ddof=1)))
    return mean - reach, mean + reach
