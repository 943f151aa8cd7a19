"""The table of methods: the ways to score an image against attribute-object pairs."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tasks.study.axis import Axis, Number, Tuned, Values
from tasks.study.choices import WEIGHTINGS

GIVEN = "scores"  # the method of a model whose scores were computed elsewhere
OPTION = "options."  # how the name starts of a setting that is an option of a user's method


@dataclass(frozen=True)
class MethodEntry:
    """What planning and reports need to know of a method.

    Attributes:
        code: Where its subclass of `tasks.methods.base.Method` is.
        title: Its name in a table for publication, if that differs from its key.
        prompts: Whether it reads the prompts of `pairs`, or those of single `concepts`.
        zero_shot: Whether it uses no training image.
        scores_objects: Whether it can score objects by themselves, which a task that predicts objects needs.
        reads_attrs: Whether its scores of objects may depend on the training images' attributes, whatever the weights.
        visits_every_pair: Whether its time grows with the number of pairs, so that a GPU can be worth using.
        in_paper: Whether it is one of the paper's methods. Those run if an experiment names no methods, and
            only their scores are taken to be on the scale of cosines.
        hyperparameters: Its own axes, in the order in which validation data chooses them. Its `fit` gets their values
            as keyword arguments.
        reads: The names of further axes whose values its `fit` gets in that way.
        arguments: Fixed keyword arguments of its `fit`.
        version: The version of its formula. Raising it recomputes this method's results, and no others.
    """

    code: str
    title: str = ""
    prompts: Literal["pairs", "concepts"] | None = None
    zero_shot: bool = False
    scores_objects: bool = False
    reads_attrs: bool = False
    visits_every_pair: bool = False
    in_paper: bool = False
    hyperparameters: tuple[Axis, ...] = ()
    reads: tuple[str, ...] = ()
    arguments: Mapping[str, Any] = field(default_factory=dict)
    version: int = 1

    @property
    def usual_weighting(self) -> str:
        """Its weighting if none is asked for. The paper balances the pairs, and the field treats all images alike."""
        return "uniform" if self.in_paper else "sample"

    @property
    def mixes_in_text(self) -> bool:
        """Whether it is fitted on images, and also compares the encoder's output with the prompts of all pairs."""
        return self.prompts is not None and not self.zero_shot


def hyperparameter(name: str, values: Number, candidates: tuple[float, ...], least_gain: float = 0.0) -> Axis:
    """Return an axis of a method's own. Unless an experiment sets it, validation data chooses among `candidates`.

    A weighting may read it too. Each value then changes the whole cell, and so is a trial.
    """

    def is_read_by_weighting(cell: Values) -> bool:
        return cell.get("weighting") in WEIGHTINGS and name in WEIGHTINGS[cell["weighting"]].reads

    def is_read_by_method(cell: Values) -> bool:
        return any(axis.name == name for axis in method_entry(cell["method"]).hyperparameters)

    return Axis(
        name=name,
        values=values,
        candidates=candidates,
        least_gain=least_gain,
        tunable=True,
        per_evaluation=True,
        usual=lambda cell: Tuned(candidates) if is_read_by_weighting(cell) else None,
        applies=lambda cell: is_read_by_method(cell) or is_read_by_weighting(cell),
        why_idle="none of the experiment's methods has this setting",
        in_paper=False,
    )


_GLS_SHRINKAGE = hyperparameter("gls_shrinkage", Number(above=0, most=1), (0.01, 0.03, 0.1, 0.3, 0.6, 0.9, 1.0))

METHODS = {
    "zs_pair": MethodEntry(
        "tasks.methods.paper:PairPrompts",
        title="ZS-Pair",
        prompts="pairs",
        zero_shot=True,
        visits_every_pair=True,
        in_paper=True,
    ),
    "zs_prim": MethodEntry(
        "tasks.methods.paper:ConceptPrompts",
        title="ZS-Prim",
        prompts="concepts",
        zero_shot=True,
        scores_objects=True,
        in_paper=True,
    ),
    "gde_pair": MethodEntry(
        "tasks.methods.paper:TangentPairs",
        title="GDE-Pair",
        visits_every_pair=True,
        in_paper=True,
        reads=("base_point",),
    ),
    "gde_prim": MethodEntry(
        "tasks.methods.paper:TangentConcepts", title="GDE-Prim", scores_objects=True, in_paper=True
    ),
    "int_prim": MethodEntry(
        "tasks.methods.paper:IntrinsicConcepts", title="Int-Prim", scores_objects=True, in_paper=True
    ),
    "gls_pair": MethodEntry(
        "tasks.methods.least_squares:LeastSquares",
        title="GLS-Pair",
        scores_objects=True,
        visits_every_pair=True,
        hyperparameters=(_GLS_SHRINKAGE,),
        reads=("weighting",),
        reads_attrs=True,
        version=4,
    ),
    "fused_pair": MethodEntry(
        "tasks.methods.least_squares:Fused",
        title="Fused-Pair",
        prompts="pairs",
        visits_every_pair=True,
        hyperparameters=(
            _GLS_SHRINKAGE,
            # A gain of under a point is within the noise of most validation splits, and does not justify the text.
            hyperparameter("text_share", Number(least=0, most=1), tuple(step / 10 for step in range(11)), 1.0),
        ),
        reads=("weighting",),
        version=3,
    ),
    "linear_probe": MethodEntry(
        "tasks.methods.baselines:LinearProbe",
        title="Linear probe",
        scores_objects=True,
        hyperparameters=(hyperparameter("linear_penalty", Number(above=0), (1e-5, 1e-4, 1e-3, 1e-2)),),
        version=5,
    ),
    "ridge_probe": MethodEntry(
        "tasks.methods.baselines:RidgeProbe",
        title="Ridge probe",
        scores_objects=True,
        hyperparameters=(hyperparameter("ridge_penalty", Number(above=0), (0.01, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)),),
        version=2,
    ),
    "knn": MethodEntry(
        "tasks.methods.baselines:NearestNeighbours",
        title="k-NN",
        scores_objects=True,
        hyperparameters=(hyperparameter("knn_k", Number(int, least=1, most=1000), (1, 3, 5, 10, 20, 50, 100, 200)),),
        version=3,
    ),
}


@dataclass(frozen=True)
class OwnMethod:
    """A method of the user's.

    Attributes:
        reference: Its class, as `module:Class`.
        options: The class's fixed keyword arguments, as JSON. Those that vary are settings of its cells.
        prompts: The kinds of prompt whose embeddings it is given.
        seed: The seed of its random numbers, unless its cell has a `method_seed`.
    """

    reference: str
    options: str = "{}"
    prompts: tuple[str, ...] = ()
    seed: int = 0

    @property
    def entry(self) -> MethodEntry:
        return MethodEntry(
            "tasks.methods.plugin:PluginMethod",
            scores_objects=True,
            reads_attrs=True,
            arguments={"method": self},
            version=3,
        )

    def arguments(self, cell: Values) -> dict[str, Any]:
        """Return the class's keyword arguments in a cell."""
        return json.loads(self.options) | {name.removeprefix(OPTION): cell[name] for name in options_of(cell)}


def options_of(names: Iterable[str]) -> list[str]:
    """Return those of some settings' or columns' names that stand for options of a user's method."""
    return [name for name in names if name.startswith(OPTION)]


def method_entry(name: str | None) -> MethodEntry:
    """Return the table's entry for a method, or an entry that runs a user's `module:Class`.

    None, the method of a task that has no methods, gets an entry that reads and visits nothing.
    """
    if name is None:
        return MethodEntry("", in_paper=True)
    return METHODS.get(name) or OwnMethod(name).entry
