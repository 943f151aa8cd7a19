"""Running a plug-in as a method.

The plug-in's class must have `fit(primitives)`, and `concept_scores(points, kind)` or `pair_scores(points)`.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any, Self

import torch
from torch import Tensor

from tasks.datasets.labels import PromptKind
from tasks.errors import InputError
from tasks.fitting.points import make_geometry
from tasks.fitting.primitives import Primitives
from tasks.fitting.training_set import TrainingSet
from tasks.matrices import row_blocks
from tasks.methods.base import Method
from tasks.networks import networks_of, seeded
from tasks.scoring.additive import AdditiveScorer
from tasks.scoring.scorer import DirectScorer, Scorer
from tasks.study.methods import OwnMethod

_TRIED_POINTS = 4


@dataclass
class GivenPrimitives(Primitives):
    """What a user's method is fitted on: the primitives, a `seed`, and a function that gives a kind of `prompts`."""

    seed: int = field(kw_only=True)
    prompts: Callable[[PromptKind], Tensor] = field(kw_only=True)


@dataclass(frozen=True)
class PluginMethod(Method):
    """A fitted instance of the user's class, adapted to `Method`. `shape` counts the attributes and the objects."""

    plugin: Any
    shape: tuple[int, int]

    def __post_init__(self) -> None:
        for network in networks_of(self.plugin):
            network.eval()

    @classmethod
    def fit(cls, data: TrainingSet, *, method: OwnMethod) -> Self:
        def prompts(kind: PromptKind) -> Tensor:
            if kind not in method.prompts:
                raise InputError(
                    f"{method.reference} reads prompts. Add `prompts: [{kind}]` to its entry in `methods`."
                )
            return data.prompt_keys(kind).vectors.to(data.device, torch.float64, copy=True)

        shared, point_map = data.primitives, data.cell_points.point_map
        seed = method.seed if data.settings["method_seed"] is None else data.settings["method_seed"]
        with torch.inference_mode(False), torch.enable_grad(), seeded(seed):
            # Autograd cannot use the cell's own tensors, which were made with it switched off.
            points, pairs, weights = (each.clone() for each in (shared.points, shared.pairs, shared.weights))
            geometry = make_geometry(point_map.name, point_map.curvature)
            given = GivenPrimitives(
                geometry, points, pairs, weights, shared.shape, shared.weighted_base, seed=seed, prompts=prompts
            )
            plugin = resolve_name(method.reference)(**method.arguments(data.settings))
            plugin.fit(given)
        fitted = cls(data.geometry, plugin, data.labels.shape)
        first, again = (fitted.object_scores(shared.points[:_TRIED_POINTS]) for _ in range(2))
        if not torch.allclose(first, again, atol=1e-6):
            raise InputError(
                f"{method.reference} gives the same points other scores each time, even with the same seed. Draw "
                "random numbers from torch's or NumPy's global generator, and do not change the model while scoring."
            )
        return fitted

    def tensors(self) -> dict[str, Tensor]:
        state = self.plugin.state_dict()
        if not isinstance(state, Mapping) or not all(isinstance(value, Tensor) for value in state.values()):
            raise InputError(f"{type(self.plugin).__name__}.state_dict must return a dict of tensors.")
        return {str(name): value.detach() for name, value in state.items()}

    def scorer(self, points: Tensor) -> Scorer:
        def scores_of(pairs: Tensor, rows: slice) -> Tensor:
            return torch.cat([block.flatten(1).index_select(1, pairs) for block in self._pair_blocks(points[rows])])

        if hasattr(self.plugin, "pair_scores"):
            return DirectScorer(scores_of)
        return AdditiveScorer(self._call("concept_scores", self.shape[:1], points, "attr"), self.object_scores(points))

    def object_scores(self, points: Tensor) -> Tensor:
        """Return `(n, O)` object scores. Without `concept_scores`, an object gets the score of its best pair."""
        if hasattr(self.plugin, "concept_scores"):
            return self._call("concept_scores", self.shape[1:], points, "obj")
        return torch.cat([block.amax(dim=1) for block in self._pair_blocks(points)])

    def _pair_blocks(self, points: Tensor) -> Iterator[Tensor]:
        """Yield the plug-in's `(images, A, O)` pair scores, a few images at a time."""
        for rows in row_blocks(len(points), self.shape[0] * self.shape[1], points.device):
            yield self._call("pair_scores", self.shape, points[rows])

    def _call(self, name: str, shape: tuple[int, ...], points: Tensor, *others: str) -> Tensor:
        """Call the plug-in's method `name`, and check that it returns usable scores of shape `(n, *shape)`."""
        with seeded(0):  # it is given a copy, which it may change
            returned = getattr(self.plugin, name)(points.clone(), *others)
        scores = torch.as_tensor(returned, dtype=torch.float64, device=points.device).clone()
        if scores.shape != (wanted := (len(points), *shape)) or not (scores < torch.inf).all():
            found = f"they are of shape {tuple(scores.shape)}" if scores.shape != wanted else "some are NaN or +inf"
            raise InputError(
                f"{type(self.plugin).__name__}.{name} must return finite scores of shape {wanted}, or -inf for what "
                f"is never to be predicted, but {found}."
            )
        return scores
