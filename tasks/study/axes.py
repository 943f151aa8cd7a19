"""The table of axes: the settings of a cell that a sweep may vary. `tasks.study.axis` explains the entries."""

from tasks.study.axis import Asked, Axis, Choice, Model, Number, Tuned, Values
from tasks.study.choices import (
    ALL,
    GEOMETRIES,
    LAYER_PATTERN,
    NATIVE,
    OUTPUT,
    WEIGHTINGS,
    features_obstacle,
    is_aligned,
)
from tasks.study.methods import METHODS

_NO = dict.fromkeys(("no", "off", "false"), "none")


def _is_whitened(cell: Values) -> bool:
    return cell["whitening"] != "none"


def _source_obstacle(source: str, asked: Asked, model: Model) -> str | None:
    return "prompts are not whitened" if source == "texts" and "none" not in (asked["whitening"] or ()) else None


_COMMON = (
    Axis(name="geometry", values=Choice((NATIVE, *GEOMETRIES)), default=(NATIVE,), words="{value}"),
    # Unless an experiment lists its values, each method takes its own. See `tasks.study.grid`.
    Axis(
        name="weighting",
        values=Choice(tuple(WEIGHTINGS), takes_plugins=True),
        text_values=tuple(filter(is_aligned, WEIGHTINGS)),
        after_points=True,
        words="{value}",
    ),
    Axis(
        name="whitening",
        values=Choice(("none", "paper"), _NO | dict.fromkeys(("yes", "on", "true"), "paper")),
        default=("none",),
        neutral="none",
        words="whitened",
    ),
    # `authors` is `unweighted`, with the weighted mean tangent vector added to each composed pair.
    Axis(
        name="base_point",
        values=Choice(("weighted", "unweighted", "authors")),
        default=("weighted",),
        after_points=True,
        unspoken="weighted",
        words="{value} base",
        label="{base_point}-base",
    ),
    Axis(
        name="feasibility",
        values=Choice(("none", "primitives"), _NO),
        default=("none",),
        off="none",
        per_evaluation=True,
        needs_pairs=True,
        applies=lambda cell: cell["world"] == "open",
        why_idle="only the open world is filtered",
        after_points=True,
        needs_validation=True,
        words="feasible",
        in_paper=False,
    ),
    Axis(
        name="source",
        values=Choice(("images", "texts"), {"image": "images", "text": "texts"}),
        default=("images",),
        off="images",
        text_values=("texts",),
        obstacle=_source_obstacle,
        implies={"texts": {"weighting": "uniform", "whitening": "none", "base_point": "weighted"}},
        after_points=True,
        words="from texts",
        label="texts",
        in_paper=False,
    ),
    Axis(
        name="features",
        values=Choice((OUTPUT, ALL), pattern=LAYER_PATTERN, example="layer_6"),
        default=(OUTPUT,),
        off=OUTPUT,
        applies=lambda cell: cell["source"] is None,
        why_idle="prompts have no layers",
        obstacle=lambda features, asked, model: features_obstacle(features, model.layers),
        # The joined vectors surround the origin, so on a sphere they would have no meaningful mean.
        implies={ALL: {"geometry": "euclidean"}},
        words="features {value}",
        label="features-{features}",
        in_paper=False,
    ),
    Axis(
        name="temperature",
        values=Number(above=0),
        default=(0.09,),
        applies=lambda cell: is_aligned(cell["weighting"]),
        why_idle="only alignment weighting has one",
        after_points=True,
        tunable=True,
    ),
    Axis(
        name="afr_gamma",
        values=Number(least=0),
        default=(Tuned((0.0, 1.0, 2.0, 4.0, 6.0, 8.0, 12.0, 16.0)),),
        applies=lambda cell: cell["weighting"] == "afr",
        why_idle="only afr weighting has one",
        after_points=True,
        tunable=True,
        in_paper=False,
    ),
    Axis(
        name="shrinkage",
        values=Number(least=0, most=1),
        usual=lambda cell: 0.1,  # with none, whitening magnifies noise unless images far outnumber dimensions
        applies=_is_whitened,
        why_idle="it applies only with `whitening: paper`",
        tunable=True,
    ),
    Axis(
        name="strength",
        values=Number(least=0),
        usual=lambda cell: cell["geometry"] and GEOMETRIES[cell["geometry"]].strength,
        applies=_is_whitened,
        why_idle="it applies only with `whitening: paper`",
        tunable=True,
    ),
    Axis(
        name="split_seed",
        values=Number(int, least=0, most=2**32 - 1),
        from_dataset="split_seeds",
        per_evaluation=True,
        selects="tasks.datasets.labels:take_repeat",
        repeats=True,
        words="split {value}",
        label="split-{split_seed}",
        in_paper=False,
    ),
    Axis(
        name="shots",
        values=Number(int, least=1, no_limit="all"),
        default=(None,),
        applies=lambda cell: cell["source"] is None,
        why_idle="prompts are never left out",
        selects="tasks.datasets.labels:draw_few_shots",
        words="{value}-shot",
        label="{shots}-shot-{seed}",
        in_paper=False,
        version=2,
    ),
    Axis(
        name="seed",
        key="seeds",
        values=Number(int, least=0, most=2**32 - 1),
        default=(0, 1, 2, 3, 4),
        applies=lambda cell: cell["shots"] is not None,
        why_idle="only `shots` are drawn at random",
        repeats=True,
        label="",
        in_paper=False,
    ),
    Axis(
        name="method_seed",
        values=Number(int, least=0, most=2**32 - 1),
        from_method=True,
        after_points=True,
        repeats=True,
        words="training seed {value}",
        label="seed-{method_seed}",
        in_paper=False,
    ),
)

AXES = {
    axis.name: axis
    for axis in (*_COMMON, *(setting for entry in METHODS.values() for setting in entry.hyperparameters))
}

# The axes that determine a cell's points.
POINT_AXES = tuple(axis.name for axis in _COMMON if not axis.after_points)
# The numbers that validation data can choose.
TUNABLE = tuple(name for name, axis in AXES.items() if axis.tunable)
# The seeds, over which a report averages.
REPEATS = tuple(name for name, axis in AXES.items() if axis.repeats)
# All other axes. Their values name the rows of a report's tables.
CATEGORIES = tuple(name for name in AXES if name not in (*TUNABLE, *REPEATS))
