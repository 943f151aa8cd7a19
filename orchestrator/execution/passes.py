"""Finding the models that can share work on their images.

A family is the models that differ in their pooling or their layers alone, so that one forward pass serves them all. A
party is the families to which the sweep file gives the same sizes and statistics under `preprocess`. Its models are
loaded side by side, so that one decoding serves them all.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from orchestrator.execution.loaded_model import Model
from orchestrator.planning.plan import Subject
from orchestrator.sources.base import Source
from orchestrator.sources.encoded import EncodedSource, Shortfall

Lacking = dict[Subject, tuple[EncodedSource, Shortfall]]  # the subjects of one model for which it has to be loaded
Family = list[list[Subject]]  # each model's subjects


class Turn(NamedTuple):
    """What one model is loaded for: the subjects that are `lacking`, and the `twins` that their passes serve too."""

    lacking: Lacking
    twins: Mapping[Subject, Subject]

    @classmethod
    def of(cls, lacking: Lacking, later: Sequence[Lacking]) -> "Turn":
        """Pair subjects with those of a later model of their family that lack the same dataset in the other pooling.

        Under `--force` each model runs by itself, because it has to be checked against its own cached vectors.
        """
        twins = {
            subject: other
            for others in reversed(later)  # so that the one with most layers is kept
            for other, (other_source, shortfall) in others.items()
            if shortfall.rows and not shortfall.forced
            for subject, (source, ours) in lacking.items()
            if subject[1] == other[1] and ours.rows and source.pools_otherwise(other_source)
        }
        return cls(lacking, twins)

    @property
    def model(self) -> Model:
        (name, _), (source, _) = next(iter(self.lacking.items()))
        return Model(name, source.spec, source.weights, both_poolings=bool(self.twins))

    @property
    def shareable(self) -> set[str]:
        """The datasets whose images it lacks, and may take from another model's decoding."""
        return {name for (_, name), (_, lacks) in self.lacking.items() if lacks.rows and not lacks.forced}


def parties(subjects: Sequence[Subject], sources: Mapping[Subject, Source]) -> list[list[Family]]:
    """Group subjects by model, family and party. A family starts with its model of most layers."""
    found: dict[Hashable, dict[str, Family]] = {}
    for model in dict.fromkeys(model for model, _ in subjects):
        source = sources[(of_model := [subject for subject in subjects if subject[0] == model])[0]]
        party: Hashable = (family := source.pass_key if isinstance(source, EncodedSource) else model)
        if isinstance(source, EncodedSource) and source.spec.preprocess.is_whole and not source.spec.runs_own_code:
            party = source.spec.preprocess
        found.setdefault(party, {}).setdefault(family, []).append(of_model)
    return [
        [sorted(family, key=lambda of_model: -len(sources[of_model[0]].traits.layers)) for family in party.values()]
        for party in found.values()
    ]


def side_by_side(turns: Sequence[Turn], room: int) -> list[list[Turn]]:
    """Group the turns of a party that lack images of one dataset, so that a group's files have at most `room` bytes."""
    groups: list[list[Turn]] = []
    sizes = {turn.model.name: turn.model.spec.size(turn.model.weights) for turn in turns if len(turns) > 1}
    for turn in turns:
        sharing = (group for group in groups if any(turn.shareable & other.shareable for other in group))
        fitting = (group for group in sharing if sum(sizes[each.model.name] for each in [*group, turn]) <= room)
        if group := next(fitting, None):
            group.append(turn)
        else:
            groups.append([turn])
    return groups
