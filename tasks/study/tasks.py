"""The table of tasks: what an experiment can measure."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from tasks.datasets.labels import Labels
from tasks.study.methods import method_entry

WORLDS = ("open", "closed")


@dataclass(frozen=True)
class TaskEntry:
    """What planning, tuning and reports need to know of a task.

    Attributes:
        code: Where the function that measures it is. That takes a `tasks.metrics.observations.Scored`; or, if the task
            predicts nothing, a `TrainingSet` and the `Evaluation`. It returns a `Result`.
        predicts: Whether a method predicts each image's `pair` or its `obj`. With None, the task has no methods.
        criteria: The metrics that validation images maximise when they choose a setting. The first defined one counts.
        headlines: The metrics by which results are ranked. The first one that is defined counts.
        shown: The metrics that a report's full tables show by default. If there are none, they show all.
        in_brief: The metrics of a report's ranking, each with its short heading. By default, the headline is shown.
        explanation: What those headings mean, in a sentence or two for a newcomer.
        has_worst_group: Whether a ranking names the pair on whose images a result is least accurate.
        lower_is_better: The metrics for which the lowest value wins.
        extremes: The metrics of a single pair, such as the worst. A split whose unseen pairs were drawn cannot tell how
            bad another split's would be, so there they get no interval.
        keys: The keys of an experiment that only this task reads, each with the reason to give if another task has it.
        metric_versions: The version of each metric's formula, where that is above 1. Raising one recomputes this task's
            results, and no others. Enter a new metric with version 2, because cached results lack it.
    """

    code: str
    predicts: Literal["pair", "obj"] | None = None
    criteria: tuple[str, ...] = ()
    headlines: tuple[str, ...] = ()
    shown: tuple[str, ...] = ()
    in_brief: Mapping[str, str] = field(default_factory=dict)
    explanation: str = ""
    has_worst_group: bool = False
    lower_is_better: tuple[str, ...] = ()
    extremes: tuple[str, ...] = ()
    keys: Mapping[str, str] = field(default_factory=dict)
    metric_versions: Mapping[str, int] = field(default_factory=dict)

    @property
    def predicts_pairs(self) -> bool:
        """Whether pairs compete for each image, so that the task has worlds and a bias."""
        return self.predicts == "pair"

    def can_use(self, method: str) -> bool:
        """Return whether a method gives the scores that this task needs."""
        return self.predicts_pairs or (self.predicts == "obj" and method_entry(method).scores_objects)

    def can_choose(self, labels: Labels) -> bool:
        """Return whether the validation split can choose a setting. For pairs, it needs both seen and unseen ones."""
        images, seen_pairs, unseen_pairs = labels.counts("val")
        return bool(seen_pairs and unseen_pairs) if self.predicts_pairs else bool(images)


TASKS = {
    "czsl": TaskEntry(
        "tasks.metrics.czsl:measure_pairs",
        predicts="pair",
        criteria=("auc_exact", "unseen", "seen"),
        headlines=("hm_exact", "pair_acc"),
        shown=("seen", "unseen", "hm", "hm_exact", "auc_exact"),
        in_brief={"seen": "seen", "unseen": "unseen", "hm_exact": "HM", "auc_exact": "AUC"},
        explanation=(
            "seen, unseen: % right on pairs with and without training images. HM, AUC: the best harmonic mean and the "
            "area of their trade-off (hm_exact, auc_exact)."
        ),
        keys={"world": "only the task czsl has worlds", "top_k": "only the task czsl ranks pairs"},
        metric_versions={"seen_field": 2},
    ),
    "robustness": TaskEntry(
        "tasks.metrics.robustness:measure_objects",
        predicts="obj",
        criteria=("worst_group_acc",),
        headlines=("worst_group_acc",),
        shown=("avg_acc", "weighted_acc", "mean_group_acc", "worst_group_acc", "gap"),
        in_brief={"avg_acc": "avg_acc", "weighted_acc": "weighted_acc", "worst_group_acc": "worst"},
        explanation="% of objects right: overall, weighted as in training, and in the worst group.",
        has_worst_group=True,
        lower_is_better=("gap",),
        extremes=("worst_group_acc", "gap"),
        metric_versions={"mean_group_acc": 2},
    ),
    "analysis": TaskEntry(
        "tasks.metrics.analysis:analyse",
        keys={"intrinsic_variance": "only the task analysis measures variances"},
        metric_versions={"isolated": 2},  # a plug-in in the same cell could once change the points
    ),
}
