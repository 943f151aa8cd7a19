"""Expands a sweep into cells. The plan depends only on the sweep and the models' traits, and no file is read."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, product

from orchestrator.planning.plan import Cell, Omission, Plan, PlanEntry, SearchSpace, Subject, distinguishing_tags
from orchestrator.sweepfile.experiment import Experiment
from orchestrator.sweepfile.schema import Sweep
from orchestrator.sweepfile.search_space import MAX_CELLS
from tasks.encoders.base import Traits
from tasks.errors import InputError
from tasks.study.axes import AXES
from tasks.study.axis import Asked, Tuned, Values
from tasks.study.choices import NATIVE
from tasks.study.grid import evaluation_combinations, fit_combinations
from tasks.study.methods import GIVEN, method_entry
from tasks.study.settings import Evaluation, Settings, has_given_scores
from tasks.study.tasks import TASKS

Reason = tuple[str, str]  # (what is left out, why)

# The evaluations of each cell, by the cell's settings, its tuned settings, whether it reads prompts, and its plug-in.
Cells = dict[tuple[Settings, SearchSpace, bool, str | None], list[Evaluation]]
_NO_TEXT = "the model has no text embeddings"


def make_plan(sweep: Sweep, traits: Mapping[Subject, Traits]) -> Plan:
    """Return the plan of all experiments. `traits` must cover every (model, dataset) that an experiment uses.

    Raises:
        InputError: If the plan is too large.
    """
    entries, omissions, fits = list[PlanEntry](), list[Omission](), 0
    for name, experiment in sweep.experiments.items():
        for subject in sweep.subjects(name):
            prompts = sweep.prompts_for(name, subject[1])
            cells, left_out = _expand(experiment, sweep.asked(name, subject[1]), traits[subject])
            omissions += [Omission(name, what, why, subject) for what, why in left_out]
            for (settings, tuned, reads_text, plugin), evaluations in cells.items():
                search = experiment.search if tuned else None
                cell = Cell(*subject, settings, prompts if reads_text else None, tuned, search, plugin)
                entries.append(PlanEntry(name, cell, tuple(evaluations)))
                fits += cell.trial_count
            _require_few(fits)
        planned = [entry.cell for entry in entries if entry.experiment == name]
        omissions += [Omission(name, what, why) for what, why in _idle_keys(experiment, planned)]
    tags = distinguishing_tags(entry.cell for entry in entries)
    entries = [replace(e, cell=replace(e.cell, tag=tags[e.cell.id])) if tags[e.cell.id] else e for e in entries]
    return Plan(tuple(entries), tuple(omissions))


def _expand(experiment: Experiment, listed: Asked, traits: Traits) -> tuple[Cells, list[Reason]]:
    """Return an experiment's cells and their evaluations for one model and dataset, and what had to be left out."""
    if not traits.has_vectors:
        return _given_scores(experiment, listed)
    asked, methods = dict(listed), experiment.usable_methods()
    asked["geometry"] = tuple(dict.fromkeys(traits.geometry if g == NATIVE else g for g in asked["geometry"] or ()))
    fits: Iterable[tuple[Values, list[Evaluation]]] = []
    left_out: list[Reason] = []

    # Zero-shot methods fit nothing, so they get one cell of their own, whatever the experiment says about fitting.
    if zero_shot := [method for method in methods if method_entry(method).zero_shot]:
        if why := _zero_shot_obstacle(asked, traits):
            left_out.append((", ".join(zero_shot), why))
        else:
            fits = [({"geometry": traits.geometry}, experiment.evaluations(zero_shot))]
    fitted = [method for method in methods if method not in zero_shot]
    if (mixing := [name for name in fitted if method_entry(name).mixes_in_text]) and (why := _text_obstacle(traits)):
        left_out.append((", ".join(mixing), why))
        fitted = [method for method in fitted if method not in mixing]
    readers = dict.fromkeys(str(each.method) for each in experiment.evaluations(fitted) if each.extra_prompts)
    if readers and not traits.has_text:
        left_out.append((", ".join(readers), _NO_TEXT))
        fitted = [method for method in fitted if method not in readers]
    if evaluations := experiment.evaluations(fitted):
        possible, impossible = _possible_values(asked, traits)
        left_out += impossible
        fits = chain(fits, fit_combinations(possible, evaluations))

    cells: Cells = {}
    for shared, evaluations in fits:
        for evaluation in evaluations:
            own, plugin = experiment.asked_by(evaluation.method), evaluation.method if evaluation.plugin else None
            commons = evaluation_combinations(asked, shared, evaluation)
            for common, variant in ((common, each) for common in commons for each in product(*own.values())):
                _require_few(len(cells) + len(left_out))
                values = {**common, **dict(zip(own, variant, strict=True))}
                tuned = {name: value for name, value in values.items() if isinstance(value, Tuned)}
                if tuned and not evaluation.task_entry.criteria:
                    left_out.append(("tuned settings", f"{evaluation.task} has no accuracy to tune by"))
                    continue
                settings = Settings(**values).replace(**dict.fromkeys(tuned))
                reads_text = settings.reads_text or evaluation.method_entry.mixes_in_text or evaluation.extra_prompts
                # A range and a list of the same values are one grid.
                space = tuple((name, each if experiment.search else Tuned(each.tune)) for name, each in tuned.items())
                cells.setdefault((settings, space, bool(reads_text), plugin), []).append(evaluation)
    if experiment.search and cells and not any(space for _, space, _, _ in cells):
        left_out.append(("search", "no setting is given as `{tune: ...}`"))
    return cells, list(dict.fromkeys(left_out))


def _require_few(fits: int) -> None:
    if fits > MAX_CELLS:
        raise InputError(
            f"this sweep has over {MAX_CELLS:,} cells and trials. Its axes multiply: shorten some, or split the sweep."
        )


def _given_scores(experiment: Experiment, asked: Asked) -> tuple[Cells, list[Reason]]:
    """Return the one cell of a model that is a file of scores, whatever the experiment says about fitting."""
    if not TASKS[experiment.task].predicts:
        return {}, [(experiment.task, "the model has scores, and no embeddings")]
    if asked["split_seed"]:
        return {}, [("repeated splits", "a file of scores is of a model that was trained on one split")]
    return {(Settings(), (), False, None): experiment.evaluations([GIVEN])}, []


def _text_obstacle(traits: Traits) -> str | None:
    """Return the reason why a model's stored image vectors cannot be compared with prompts, or None if they can."""
    if not traits.has_text:
        return _NO_TEXT
    return None if traits.zero_shot == "vectors" else "its zero-shot scores need patches, which cannot be mixed in"


def _zero_shot_obstacle(asked: Asked, traits: Traits) -> str | None:
    """Return the reason why an experiment cannot have zero-shot scores for a model, or None if it can."""
    if not traits.has_text:
        return _NO_TEXT
    if traits.zero_shot == "lost":
        return "its zero-shot scores need patches, which no file of vectors has"
    if traits.geometry not in (asked["geometry"] or ()) or "none" not in (asked["whitening"] or ()):
        return "zero-shot scores need the native geometry and no whitening"
    return None


def _possible_values(asked: Asked, traits: Traits) -> tuple[Asked, list[Reason]]:
    """Return the requested values of each axis that a model supports, and a reason for each value that is dropped."""
    possible, left_out = dict(asked), []
    for name, listed in asked.items():
        axis, kept = AXES[name], []
        for value in listed or ():
            lacks_text = value in axis.text_values and not traits.has_text
            if why := _NO_TEXT if lacks_text else axis.obstacle(value, asked, traits):
                left_out.append((f"{name} {value}", why))
            else:
                kept.append(value)
        possible[name] = None if listed is None else tuple(kept)
    return possible, left_out


def _idle_keys(experiment: Experiment, cells: Sequence[Cell]) -> Iterator[Reason]:
    """Yield each key or method that an experiment sets but that has no effect on any of its cells, with the reason."""
    given, task, asked = experiment.model_fields_set, TASKS[experiment.task], experiment.asked()
    for other in TASKS.values():
        for key, why in other.keys.items():
            if key in given and getattr(experiment, key) and key not in task.keys:
                yield key, why
    computed = [cell.definition for cell in cells if not has_given_scores(cell.settings)]
    for name, axis in AXES.items():
        is_set = axis.sweep_key in given and any(map(axis.is_used, asked[name] or ()))
        if axis.sweep_key and is_set and axis.why_idle and computed and not any(name in cell for cell in computed):
            yield axis.sweep_key, axis.why_idle
    if unusable := [name for name in experiment.methods or () if not task.can_use(name)]:
        lack = "needs an object term" if task.predicts else "has no methods"
        yield ", ".join(unusable), f"{experiment.task} {lack}"
