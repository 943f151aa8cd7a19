"""Expanding a sweep into cells. This is a pure function of the sweep and the models' traits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

from orchestrator.planning.plan import Cell, Entry, Omission, Plan, Search, Subject, distinguishing_tags
from orchestrator.sweepfile.schema import NATIVE, Experiment, Sweep
from orchestrator.sweepfile.search_space import Tuned
from tasks.catalog import CRITERIA, GEOMETRIES, METHODS, TUNABLE, is_aligned, method_entry
from tasks.cell_data.inputs import Evaluation, Settings
from tasks.encoders.base import Traits

Fit = tuple[Settings, Search]

_NO_TEXT = "the model has no text embeddings"


def make_plan(sweep: Sweep, traits: Mapping[Subject, Traits]) -> Plan:
    """The cells of every experiment. `traits` must cover every (model, dataset) that one of them uses."""
    entries: list[Entry] = []
    omissions: list[Omission] = []
    for name, experiment in sweep.experiments.items():
        omissions += [Omission(name, what, why) for what, why in _idle_keys(experiment)]
        for subject in sweep.subjects(name):
            prompts = sweep.prompts_for(name, subject[1])
            cells, left_out = _expand(experiment, traits[subject])
            omissions += [Omission(name, what, why, subject) for what, why in left_out]
            for (settings, tuned), evaluations in cells.items():
                cell = Cell(*subject, settings, prompts if settings.reads_text else None, tuned)
                entries.append(Entry(name, cell, evaluations))
    tags = distinguishing_tags(entry.cell for entry in entries)
    entries = [replace(e, cell=replace(e.cell, tag=tags[e.cell.id])) if tags[e.cell.id] else e for e in entries]
    return Plan(tuple(entries), tuple(omissions))


def _expand(experiment: Experiment, traits: Traits) -> tuple[dict[Fit, tuple[Evaluation, ...]], list[tuple[str, str]]]:
    """One subject's cells, and what is left out and why.

    Zero-shot methods fit nothing, so they get one cell of their own, whatever the weightings and base points.
    """
    fits: dict[Fit, tuple[Evaluation, ...]] = {}
    left_out: list[tuple[str, str]] = []
    geometries = list(dict.fromkeys(traits.geometry if name == NATIVE else name for name in experiment.geometry))
    methods = _methods(experiment)

    if zero_shot := [method for method in methods if method_entry(method).zero_shot]:
        if not traits.has_text:
            left_out.append((", ".join(zero_shot), _NO_TEXT))
        elif traits.zero_shot == "lost":
            left_out.append((", ".join(zero_shot), "its zero-shot scores need patches, which no file of vectors has"))
        elif traits.geometry not in geometries or "none" not in experiment.whitening:
            left_out.append((", ".join(zero_shot), "zero-shot scores need the native geometry and no whitening"))
        else:
            fits[Settings(traits.geometry), ()] = _evaluations(experiment, zero_shot)

    if evaluations := _evaluations(experiment, [method for method in methods if method not in zero_shot]):
        weightings = [name for name in experiment.weighting if traits.has_text or not is_aligned(name)]
        left_out += [(f"weighting {name}", _NO_TEXT) for name in experiment.weighting if name not in weightings]
        found = list(_fits(experiment, geometries, weightings)) if "images" in experiment.source else []
        usable = [fit for fit in found if not fit[1] or experiment.task in CRITERIA]
        if usable != found:
            left_out.append(("tuned settings", "analysis has no accuracy to tune by"))
        if "texts" in experiment.source:
            if traits.has_text and "none" in experiment.whitening:
                usable += [(Settings(name, "uniform", "none", "weighted", source="texts"), ()) for name in geometries]
            else:
                left_out.append(("source texts", "prompts are not whitened" if traits.has_text else _NO_TEXT))
        fits |= dict.fromkeys(usable, evaluations)
    cells: dict[Fit, tuple[Evaluation, ...]] = {}
    for (settings, tuned), asked in fits.items():
        for evaluation in asked:
            for variant in _variants(experiment, settings, evaluation):
                cells[variant, tuned] = (*cells.get((variant, tuned), ()), evaluation)
    return cells, left_out


def _variants(experiment: Experiment, settings: Settings, evaluation: Evaluation) -> Iterator[Settings]:
    """The settings with each value of the axes that only some evaluations have."""
    filters = (
        [None if name == "none" else name for name in experiment.feasibility] if evaluation.world == "open" else [None]
    )
    shrinkages = (evaluation.method == "gls_pair" and experiment.gls_shrinkage) or (None,)
    for feasibility, shrinkage in product(filters, shrinkages):
        yield replace(settings, feasibility=feasibility, gls_shrinkage=shrinkage)


def _methods(experiment: Experiment) -> list[str]:
    if experiment.task == "analysis":
        return []
    named = experiment.methods or [name for name, entry in METHODS.items() if entry.usual]
    return [name for name in named if experiment.task == "czsl" or method_entry(name).object_term]


def _evaluations(experiment: Experiment, methods: Sequence[str]) -> tuple[Evaluation, ...]:
    if experiment.task == "analysis":
        return (Evaluation("analysis", intrinsic_variance=experiment.intrinsic_variance),)
    if experiment.task != "czsl":
        return tuple(Evaluation(experiment.task, method) for method in methods)
    top_k = tuple(sorted(set(experiment.top_k) - {1}))
    return tuple(Evaluation("czsl", method, world, top_k) for world in experiment.world for method in methods)


def _fits(experiment: Experiment, geometries: Sequence[str], weightings: Sequence[str]) -> Iterator[Fit]:
    axes = product(geometries, weightings, experiment.whitening, experiment.base_point)
    for geometry, weighting, whitening, base_point in axes:
        defaults, whitened = GEOMETRIES[geometry], whitening != "none"
        temperatures = experiment.temperature if is_aligned(weighting) else (None,)
        shrinkages = (experiment.shrinkage or (defaults.shrinkage,)) if whitened else (None,)
        strengths = (experiment.strength or (defaults.strength,)) if whitened else (None,)
        for numbers in product(temperatures, shrinkages, strengths):
            fixed = [None if isinstance(number, Tuned) else number for number in numbers]
            tuned = tuple((name, n.tune) for name, n in zip(TUNABLE, numbers, strict=True) if isinstance(n, Tuned))
            settings = Settings(geometry, weighting, whitening, base_point, fixed[0], fixed[1], fixed[2])
            for shots in experiment.shots:
                yield from (
                    (replace(settings, shots=shots, seed=seed), tuned)
                    for seed in (experiment.seeds if shots else [None])
                )


def _idle_keys(experiment: Experiment) -> Iterator[tuple[str, str]]:
    """What the experiment asks for that can have no effect on any model."""
    given = experiment.model_fields_set
    if "world" in given and experiment.task != "czsl":
        yield "world", "only the task czsl has worlds"
    if "top_k" in given and experiment.task != "czsl":
        yield "top_k", "only the task czsl ranks pairs"
    if experiment.intrinsic_variance and experiment.task != "analysis":
        yield "intrinsic_variance", "only the task analysis measures variances"
    if "primitives" in experiment.feasibility and (experiment.task != "czsl" or "open" not in experiment.world):
        yield "feasibility", "only the open world is filtered"
    if "gls_shrinkage" in given and "gls_pair" not in _methods(experiment):
        yield "gls_shrinkage", "only gls_pair has one"
    if "seeds" in given and not any(experiment.shots):
        yield "seeds", "only `shots` are drawn at random"
    if any(experiment.shots) and "images" not in experiment.source:
        yield "shots", "prompts are never left out"
    if unusable := [name for name in experiment.methods or () if name not in _methods(experiment)]:
        why = "analysis has no methods" if experiment.task == "analysis" else "robustness needs an object term"
        yield ", ".join(unusable), why
    if "temperature" in given and not any(map(is_aligned, experiment.weighting)):
        yield "temperature", "only alignment weighting has one"
    for key in ("shrinkage", "strength"):
        if key in given and experiment.whitening == ("none",):
            yield key, "it applies only with `whitening: paper`"
