"""Accuracy of object predictions across groups. A group is a pair."""

import numpy as np
from numpy.typing import NDArray

from tasks.metrics import Metrics


def robustness_metrics(right: NDArray[np.bool_], groups: NDArray[np.int64], train_groups: NDArray[np.int64]) -> Metrics:
    """Average, worst-group and train-weighted accuracy.

    Args:
        right: `(n,)` whether each image's object was predicted.
        groups: `(n,)` their groups.
        train_groups: The groups of the training images.
    """
    present, members = np.unique(groups, return_inverse=True)
    accuracies = 100 * np.bincount(members, right) / np.bincount(members)
    shares = np.bincount(train_groups, minlength=present[-1] + 1)[present]
    average, worst = 100 * float(right.mean()), float(accuracies.min())
    return {
        "avg_acc": average,
        "worst_group_acc": worst,
        "gap": average - worst,
        "weighted_acc": float(np.average(accuracies, weights=shares)) if shares.any() else None,
    }
