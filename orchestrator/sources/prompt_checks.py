"""Finding phrases that name no label, and labels that would make meaningless prompts."""

import re
from collections.abc import Iterator, Mapping, Sequence

from orchestrator.planning.plan import WorkUnit
from orchestrator.sources.dataset import Dataset
from orchestrator.sweepfile.schema import Sweep
from tasks.account import Item, Use
from tasks.datasets.labels import Labels, PromptKind
from tasks.datasets.prompts import Prompts
from tasks.errors import nearest

_NUMBER = re.compile(r"-?\d+(\.0)?")


def idle_phrases(sweep: Sweep, dataset: str, labels: Mapping[str, Labels]) -> Iterator[Item]:
    """Yield a doubt about each key of `phrases` that applies to a dataset and is no label.

    The phrases of a sweep or an experiment may be meant for any of its datasets, so they are checked only if `labels`
    has them all.
    """
    served = {name: {used for _, used in sweep.subjects(name)} for name in sweep.experiments}
    scopes = [(sweep.datasets[dataset].prompts, {dataset}), (sweep.prompts, set().union(*served.values()))]
    scopes += [(sweep.experiments[name].prompts, datasets) for name, datasets in served.items()]
    for prompts, datasets in scopes:
        if dataset in datasets and datasets <= labels.keys():
            names = {name for used in datasets for name in (*labels[used].attrs, *labels[used].objs)}
            for key in {**prompts.phrases, **prompts.in_pairs.phrases, **prompts.in_concepts.phrases}:
                if key not in names:
                    doubt = f"of `phrases` is no label. {nearest(key, names)}Correct it, or delete it."
                    yield Item("key", key, Use.UNDECIDED, doubt)


def bad_wordings(sweep: Sweep, dataset: Dataset, units: Sequence[WorkUnit]) -> Iterator[Item]:
    """Yield doubts about the labels in the prompts that the work units read. A benchmark's are as published."""
    if dataset.manifest.benchmark or sweep.datasets[dataset.name].labels_as_written:
        return
    wordings: dict[tuple[str, PromptKind, bool], Prompts] = {}
    for unit in units:
        for each in unit.evaluations if (prompts := unit.cell.prompts) else ():
            of_concepts = each.method_entry.prompts == "concepts"
            reads_attrs = each.task_entry.predicts_pairs or not of_concepts
            wordings[repr(prompts), "obj" if of_concepts else "pair", reads_attrs] = prompts  # type: ignore[assignment]
    for (_, kind, reads_attrs), prompts in wordings.items():
        if reads_attrs:
            yield from _bad_words(prompts, kind, "attribute", dataset.labels.attrs)
        yield from _bad_words(prompts, kind, "object", dataset.labels.objs)


def _bad_words(prompts: Prompts, kind: PromptKind, noun: str, names: Sequence[str]) -> Iterator[Item]:
    """Yield doubts about a column's labels: if they are bare numbers, and if two of them get the same words."""
    phrases = prompts.phrases | (prompts.in_pairs if kind == "pair" else prompts.in_concepts).phrases
    if all(map(_NUMBER.fullmatch, names)) and (bare := [name for name in names if name not in phrases]):
        example = f"`prompts: {{phrases: {{'{bare[0]}': red}}}}`"
        fix = f"Give each number its words, as in {example}, or set `labels_as_written: true`."
        yield Item(noun, bare[0], Use.UNDECIDED, f"is a bare number, which means nothing in a prompt. {fix}")
    first: dict[str, str] = {}
    for name, words in zip(names, prompts.words(kind, names), strict=True):
        if (other := first.setdefault(" ".join(words.lower().split()), name)) != name:
            fix = "Give each its own words in `phrases`, or set `labels_as_written: true`."
            yield Item(noun, name, Use.UNDECIDED, f"gets the same prompts as {other!r}. {fix}")
