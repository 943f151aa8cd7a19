"""The confidence interval of a mean over repeats: random splits of one dataset, or seeds."""

from collections.abc import Collection

import numpy as np


def margin_of_mean(values: Collection[float], test_ratio: float = 0.0) -> float:
    """Return half the width of the 95% t interval of the mean of `values`, or 0 if there is only one value.

    Splits share most of their images, so their values are correlated, and a plain t interval would be too narrow. For
    them, give `test_ratio`, the ratio of test to training images. The variance of the mean of `J` values is then taken
    to be `1 / J + test_ratio` times the values' variance, as Nadeau and Bengio (2003) propose.
    """
    count = len(values)
    if count < 2:
        return 0.0
    from scipy.special import stdtrit

    return float(stdtrit(count - 1, 0.975) * np.sqrt((1 / count + test_ratio) * np.var(list(values), ddof=1)))
