"""The paper's numbers and claims beside a run's, and the known reasons why they may differ."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import polars as pl

from orchestrator import bundled
from orchestrator.report.document import SIGNIFICANT, Point, Section
from orchestrator.report.verdicts import tally
from orchestrator.runs.files import KEY
from orchestrator.runs.scores import PLACE, Estimate, Score, distinct, grouped
from orchestrator.sweepfile.load import load_sweep
from orchestrator.sweepfile.schema import Sweep
from tasks.datasets.labels import PromptKind
from tasks.datasets.prompts import Prompts
from tasks.datasets.published import BENCHMARKS
from tasks.errors import counted
from tasks.study.axes import AXES, TUNABLE
from tasks.study.methods import method_entry

TITLES = {
    1: "recognition",
    2: "whitening",
    3: "robustness",
    4: "DINOv2's geometry",
    5: "separation of primitives",
    6: "weighting",
    7: "object and attribute accuracy",
    8: "seen and pair accuracy",
}
_TASKS = {3: "robustness", 5: "analysis"}
_SETTINGS = ("geometry", "weighting", "whitening", "method")
_WEIGHTS = ("encoder", "name", "pretrained", "checkpoint", "pooling", "projection", "text_pretrained")
_OTHER_DATA = ("resplit", "train_from", "min_per_pair", "max_per_pair", "where")  # a dataset's keys that change it

Key = tuple[Any, ...]  # identifies a result in the paper: its task, dataset and model, then its `_SETTINGS`
# The metrics by which claims are judged, for each task.
_METRICS = {"czsl": ("hm", "hm_exact"), "robustness": ("worst_group_acc",)}
# The settings on which two compared scores must agree, unless a contrast says otherwise.
_SAME = ("model", "dataset", "task", "world", "method", "tuned", "prompts", *AXES)
# The settings in which a fitted score may differ from the zero-shot score that it is compared with.
_FITTING = ("weighting", "base_point", "temperature", "tuned", "prompts", "source", "features")


class PublishedNumber(NamedTuple):
    """One published number from a table of the paper (not a plot)."""

    table: int
    key: Key
    metric: str
    value: float


@cache
def published_numbers() -> list[PublishedNumber]:
    """Return every number of the paper's eight tables."""
    rows = pl.read_csv((bundled.FOLDER / "published.csv").read_bytes())
    return [
        PublishedNumber(table, (_TASKS.get(table, "czsl"), *key), metric, value)
        for table, *key, metric, value in rows.select("table", "dataset", "model", *_SETTINGS, "metric", "value").rows()
    ]


@cache
def paper_sweep() -> Sweep:
    """Return the bundled sweep that defines the authors' models and prompts."""
    return load_sweep(bundled.FOLDER / "paper.yaml", ())


def named_weights(score: Score) -> str | None:
    """Return the name of the paper's model that has the same published weights as a score's model, or None."""
    weights, models = [score.entry("model").get(key) for key in _WEIGHTS], paper_sweep().models
    return next((name for name in models if weights == [getattr(models[name], key, None) for key in _WEIGHTS]), None)


def is_beyond(score: Score) -> bool:
    """Return whether a score uses a method or an axis that the paper does not have."""
    further_axes = [axis for axis in AXES.values() if not axis.in_paper and axis.is_used(score[axis.name])]
    return bool(further_axes) or not method_entry(score["method"]).in_paper


def key_of(score: Score) -> Key | None:
    """Return the key under which the paper would list a score, or None if its settings are not the paper's.

    The base point is ignored. The weights of a plug-in, or of a model that is read from a file, cannot be identified,
    so such a model is matched by its name in the sweep.
    """
    spec = score.entry("model")
    local = ":" in spec["encoder"] or any(str(spec.get(key)).startswith("/") for key in (*_WEIGHTS, "path"))
    if is_beyond(score) or score["world"] == "closed" or score["tuned"]:
        return None
    if any(score.entry("dataset").get(key) for key in _OTHER_DATA):
        return None
    numbers = {name: AXES[name].default_in(score.about) for name in TUNABLE}
    if score["geometry"] == "euclidean":  # the paper whitens there without shrinkage
        numbers["shrinkage"] = 0
    if any(score[name] not in (None, number) for name, number in numbers.items()):
        return None
    model = score["model"] if local else named_weights(score)
    return (score["task"], score.data["benchmark"] or score["dataset"], model, *score.key(_SETTINGS))


def matches(scores: Sequence[Score]) -> dict[Key, list[Score]]:
    """Return the scores that match each published key, with those that use the default base point first."""
    published, found = {target.key for target in published_numbers()}, dict[Key, list[Score]]()
    for score in sorted(distinct(scores), key=lambda score: score["base_point"] not in (None, "weighted")):
        if (key := key_of(score)) and key in published:
            found.setdefault(key, []).append(score)
    return found


def paper_tables(planned: Sequence[Score], shown: Sequence[Score]) -> Iterator[tuple[str, list[Score], list[str]]]:
    """Yield the name, the `shown` scores and the metrics of each table that `planned` covers, a dataset at a time."""
    found, admitted = matches(planned), {score.key(KEY) for score in shown}
    for number, title in TITLES.items():
        targets = [target for target in published_numbers() if target.table == number]
        if all(target.key in found for target in targets):
            scores = dict.fromkeys(found[target.key][0] for target in targets)
            for part in grouped((score for score in scores if score.key(KEY) in admitted), PLACE).values():
                yield f"Table {number}: {title}", part, list(dict.fromkeys(target.metric for target in targets))


class Contrast(NamedTuple):
    """A prediction that one value of a setting scores higher than another, all else being equal.

    Attributes:
        setting: The axis that is varied, or `method`.
        ahead: The value that should win.
        behind: The value that should lose.
        name: A format string that tells this contrast from the claim's others. It is filled in with the settings
            of the score that should win, and the method `behind`. Each name's comparisons are counted separately.
        free: Other settings in which the two scores may differ.
        applies: Tells whether a score takes part in the comparison.
    """

    setting: str
    ahead: str
    behind: str
    name: str = "{method} over {behind}"
    free: Sequence[str] = ()
    applies: Callable[[Score], bool] = lambda score: score["task"] == "czsl"


def _is_dinov2(score: Score) -> bool:
    return score["task"] == "czsl" and "dinov2" in f"{score['model']} {score.entry('model').get('name')}".lower()


# Each claim, with the contrasts that test it.
CLAIMS = {
    "Primitives beat pairs": [
        Contrast("method", "zs_prim", "zs_pair"),
        Contrast("method", "gde_prim", "gde_pair"),
        Contrast("method", "int_prim", "gde_pair"),
    ],
    "Whitening helps a dataset of low variance, which in the paper is UT-Zappos": [
        Contrast("whitening", "paper", "none", "on {dataset}", ("shrinkage", "strength", "tuned"))
    ],
    "Object primitives raise worst-group accuracy": [
        Contrast("method", method, "zs_prim", free=_FITTING, applies=lambda score: score["task"] == "robustness")
        for method in ("gde_prim", "int_prim")
    ],
    "Intrinsic primitives beat tangent ones in hyperbolic space": [
        Contrast(
            "method", "int_prim", "gde_prim", "{base_point} base point", (), lambda s: s["geometry"] == "hyperbolic"
        )
    ],
    "Euclidean beats spherical for DINOv2": [
        Contrast("geometry", "euclidean", "spherical", "", ("shrinkage", "strength"), _is_dinov2)
    ],
    "Weighted primitives beat uniform ones": [
        Contrast("weighting", "alignment", "uniform", "", ("temperature", "tuned", "prompts"))
    ],
}


def claims(scores: Sequence[Score]) -> Section:
    """Return the section that says how often each claim holds. A claim that the scores cannot test is left out."""
    done = [score for score in distinct(scores) if score.values and score["task"] in _METRICS and not is_beyond(score)]
    points = [
        Point(statement, lines)
        for statement, contrasts in CLAIMS.items()
        if (lines := [line for contrast in contrasts for line in _verdicts(contrast, done)])
    ]
    note = f"{SIGNIFICANT} Nothing corrects for the number of cells."
    return Section("The paper's claims", points, notes=[note], summary=True)


def _verdicts(contrast: Contrast, scores: Sequence[Score]) -> Iterator[str]:
    """Yield a line for each name and metric of a contrast: how often it holds, and how often significantly."""
    leads: dict[tuple[str, str], list[Estimate]] = {}
    same = [name for name in _SAME if name not in (contrast.setting, *contrast.free)]
    for group in grouped(filter(contrast.applies, scores), same).values():
        sides = ([s for s in group if s[contrast.setting] == value] for value in (contrast.ahead, contrast.behind))
        for (ahead, behind), metric in product(product(*sides), _METRICS[group[0]["task"]]):
            name = contrast.name.format(behind=behind.titles["method"], **ahead.about | ahead.titles)
            if lead := ahead.minus(behind, metric):
                leads.setdefault((f"{name}, " if name else "", metric), []).append(lead)
    for (name, metric), found in leads.items():
        holds = sum(lead.value > 0 for lead in found)
        yield f"{name}by {metric}: holds in {holds:,} of {counted(len(found), 'cell')}; {tally(found, metric)}"


def is_exchanged(number: PublishedNumber) -> bool:
    """Return whether a number is in one of the two columns that Table 2 seems to exchange. See `docs/paper.md`."""
    *_, whitening, method = number.key
    return (number.table, number.metric, whitening) == (2, "hm", "paper") and method in ("gde_pair", "int_prim")


def doubts(score: Score, target: PublishedNumber) -> Iterator[str]:
    """Yield why the published figure is doubtful, or why the dataset or the model may not be the paper's at all."""
    if is_exchanged(target):
        yield (
            "The paper's Table 2 seems to exchange the whitened hm of gde_pair and int_prim: with CLIP-L and DINOv2-L, "
            "orch's values fit its figures only the other way round. They are compared as printed."
        )
    images, published = score.data["images"], BENCHMARKS[target.key[1]]
    if images and images != {split: counts[0] for split, counts in published.counts.items()}:
        yield f"This copy of {published.title} has other numbers of images than the published one."
    if not named_weights(score):
        yield "A model is a plug-in or is read from a file, so only its name says that it is the paper's."


def differences(score: Score, target: PublishedNumber) -> Iterator[str]:
    """Yield what may explain a difference from a published number: any doubts, the sweep's settings, then formulas."""
    yield from doubts(score, target)
    (task, dataset, model, geometry, weighting, whitening, method), paper = target.key, paper_sweep()
    ours = score.entry("model").get("preprocess") or {}
    theirs = paper.models[model].model_dump(mode="json")["preprocess"]
    if ours and not ours["as_stored"]:
        yield "The paper ignores EXIF orientation and transparency. This sweep lacks `preprocess: {as_stored: true}`."
    if any(ours.get(key) != value for key, value in theirs.items() if key not in ("as_stored", "background")):
        yield "The paper squashes images to 256, crops 224 and uses ImageNet's statistics. This sweep does not say so."
    if score.weights.get("precision") in ("float16", "bfloat16"):
        yield "The paper embeds images in float32, and this run in half precision. `precision: float32` changes that."
    if score["prompts"] and _has_other_prompts(score, paper.prompts_for("main", dataset)):
        yield "The prompts are not the paper's."
    if model == "dinov2-l":
        yield "The paper pools DINOv2's patches by each image's true label, on test images too. orch never does."
    if geometry == "hyperbolic":
        if score["base_point"] == "weighted" and method != "int_prim":
            yield "The paper takes the hyperbolic base point unweighted. This cell's is weighted."
        if score["base_point"] != "authors" and method == "gde_pair":
            yield "The paper adds the mean tangent vector to each hyperbolic pair, as `base_point: authors` does."
        if weighting:
            yield "The paper stops each hyperbolic mean after 10 steps. orch's have converged."
        if whitening != "none":
            yield "The paper centres hyperbolic whitening at the Lorentz centroid, and orch at the Fréchet mean."
        yield "The paper's hyperbolic scores use ambient cosines, fixed curvatures and normalised texts. orch's do not."
    if geometry == "euclidean" and whitening != "none":
        yield "The paper's Euclidean whitening rotates to the principal axes. orch's is symmetric."
    if task == "robustness" and method == "gde_prim":
        yield "The paper aligns these weights with pair texts recomposed from primitives. orch uses the pair's text."
    if task == "robustness" and weighting:
        yield "The paper says that it uses no group labels, but these weights balance the groups, there and here."
    if target.metric.startswith("corr"):
        yield "The paper calls this Pearson's correlation. It is the RV coefficient."
    if target.metric == "mi_obj_attr":
        yield "mi_obj_attr is a property of the split, not of the model."
    if target.metric in ("mi_obj_pair", "mi_attr_pair"):
        yield "The paper takes more canonical correlations than exist, so rounding error can decide its value."
    if target.table == 4 and dataset == "vaw-czsl":
        yield "The paper's Table 4 calls this dataset AWA."


def _has_other_prompts(score: Score, theirs: Prompts) -> bool:
    """Return whether a score's prompts differ from the authors' in a template or in the words for a label."""
    ours = Prompts.model_validate(score["prompts"])
    kinds: list[PromptKind] = ["pair"]
    if score["method"] == "zs_prim":
        kinds = ["attr", "obj"] if score["world"] else ["obj"]
    _, attrs, objs = score.run.test_images(score["model"], score["dataset"]) or (None, [], [])
    labels = {"pair": attrs + objs, "attr": attrs, "obj": objs}
    return any(
        getattr(ours, kind) != getattr(theirs, kind)
        or ours.words(kind, labels[kind]) != theirs.words(kind, labels[kind])
        for kind in kinds
    )
