"""The metrics of the task `robustness`: object accuracy across groups. A group is the images of one pair."""

import numpy as np
from numpy.typing import NDArray

from tasks.metrics import Result
from tasks.metrics.bootstrap import Counts, Flags, Floats, ratio
from tasks.metrics.observations import Scored
from tasks.scoring.summary import Guesses


def measure_objects(scored: Scored[Guesses]) -> Result:
    """Measure the task `robustness`."""
    guesses, labels, groups = scored.observation, scored.labels, scored.true_pairs
    right = guesses.objects == labels.shape.obj_of(groups)
    outcomes = {"right": right, "predicted": guesses.objects.astype(np.int32), "lead": guesses.leads.astype(np.float32)}
    train_groups = groups[:0] if labels.lacks_attr.any() else labels.pairs_of("train")
    return scored.result(RobustnessMetrics(right, groups, train_groups), outcomes)


class RobustnessMetrics:
    """The accuracy over all images, and the worst, the mean and the train-weighted mean of the groups' accuracies.

    Args:
        right: `(n,)` whether each image's object was predicted correctly.
        groups: `(n,)` each image's group, as a pair number.
        train_groups: Each training image's group. It is empty unless all of those are known.
    """

    def __init__(self, right: Flags, groups: NDArray[np.int64], train_groups: NDArray[np.int64]) -> None:
        self._order = groups.argsort(kind="stable")
        present, self._starts = np.unique(groups[self._order], return_index=True)
        self._right = right[self._order]
        self._shares = np.bincount(train_groups, minlength=present[-1] + 1)[present]

    def __call__(self, counts: Counts) -> dict[str, Floats]:
        """Return each metric's `(draws,)` values. A group with no image in a draw is left out of that draw."""
        counts = counts.take(self._order, axis=1)
        sizes, hits = (np.add.reduceat(c, self._starts, axis=1, dtype=np.int32) for c in (counts, counts * self._right))
        accuracies, shares = 100 * ratio(hits, sizes), self._shares * (sizes > 0)
        average, worst = 100 * ratio(hits.sum(axis=1), sizes.sum(axis=1)), np.nanmin(accuracies, axis=1)
        weighted = ratio(np.nansum(accuracies * shares, axis=1), shares.sum(axis=1))
        metrics = {"avg_acc": average, "worst_group_acc": worst, "gap": average - worst, "weighted_acc": weighted}
        return metrics | {"mean_group_acc": np.nanmean(accuracies, axis=1)}
