"""`orch fit`: fits one method of one cell, and saves it as a file with which `orch predict` labels new images."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Annotated

import numpy as np
import typer

from orchestrator import __version__, events
from orchestrator.commands import options
from orchestrator.commands.dispatch import dispatch, target_of, with_sweep_of_run
from orchestrator.commands.embed import embed_all
from orchestrator.commands.output import require_output
from orchestrator.commands.session import Session
from orchestrator.execution.computing import CellProcess, CellTask
from orchestrator.planning.plan import PlanEntry, WorkUnit
from orchestrator.planning.wording import option_word, setting_words
from orchestrator.ray_options import CELL_SECONDS, ENCODER_SECONDS, GPU_WAIT_SECONDS, RayOptions
from orchestrator.request import Request
from orchestrator.runs.trials import Trials
from orchestrator.sources.base import Source
from orchestrator.sources.encoded import describe_encoder, note_method_folder
from orchestrator.sources.preflight import Preflight
from orchestrator.sweepfile.schema import Sweep
from orchestrator.termination import FAILED
from tasks.atomic import write_output
from tasks.errors import InputError, NumericalError, PluginError, counted, first_few
from tasks.hardware.cards import usable_cores
from tasks.model.estimator import can_validate
from tasks.plugins import installed, read_code
from tasks.study.axes import AXES, REPEATS, TUNABLE
from tasks.study.methods import GIVEN, options_of
from tasks.study.settings import Evaluation, fits_on_images, has_given_scores, is_zero_shot
from tasks.study.tasks import TASKS

_KEYS = ("experiment", "task", "model", "dataset", *AXES, "world", "method")
_PROBES = 32  # how many images show whether a saved plug-in comes back as it was


def fit(
    file: options.SweepOrRun,
    output: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")] = Path("model.safetensors"),
    cache: options.CacheFolder = None,
    only: options.Only = None,
    overrides: options.Overrides = None,
    plugins: options.Plugins = None,
    keep_split: Annotated[
        bool, typer.Option("--keep-split", help="Fit on the split that a sweep would make, not on all the images.")
    ] = False,
    local: options.Local = False,
    address: options.Address = None,
    cluster: options.Cluster = None,
    cpu: options.Cpu = False,
    gpu_wait: options.GpuWait = GPU_WAIT_SECONDS,
    encoder_timeout: options.EncoderTimeout = ENCODER_SECONDS,
) -> int:
    on_ray = RayOptions(cpu=cpu, gpu_wait_seconds=gpu_wait, encoder_seconds=encoder_timeout)
    request = Request("fit", file, str(output), cache, only or (), overrides or (), keep_split=keep_split, ray=on_ray)
    request = with_sweep_of_run(request, plugins)
    return dispatch(request, target_of(request, local=local, address=address, cluster=cluster))


def run(request: Request, load: Callable[[], Sweep]) -> int:
    """Fit and save the one selected method, computing any missing embeddings first. Return the exit status.

    Of a run's results, the best on validation data is selected. A dataset that a sweep would split is fitted on whole,
    unless `--keep-split` is given or `--only` selects one split.

    Raises:
        InputError: Before any work, if the input is unusable or the selection is not exactly one method of one cell.
    """
    sweep, output = load(), Path(str(request.folder)).expanduser()
    require_output(output)
    is_whole = not request.keep_split and not any(option.strip().startswith("split_seed") for option in request.only)
    with Session(request.ray) as session:
        if request.home:
            best = _best_on_val(session.prepare(sweep, request), session)
            only = [f"{key}={word}" for key, word in best.items() if word and not (is_whole and key == "split_seed")]
            request = replace(request, only=only)
        if is_whole:
            sweep = sweep.model_copy(update={"datasets": {n: spec.for_fitting() for n, spec in sweep.datasets.items()}})
        preflight = session.prepare(sweep, request)
        unit = _only_unit(preflight.selected.entries)
        if (source := preflight.sources.get(unit.cell.subject)) and source.needs_patches(unit):
            raise InputError(
                f"the zero-shot scores of {unit.cell.model!r} need patches, which a fitted file cannot use."
            )
        if own_method := unit.evaluations[0].plugin:
            read_code(own_method.reference, sweep.code_folder, [["state_dict"], ["load_state_dict"]])
        try:
            with installed(source.code_of(unit) if source else []):
                return embed_all(preflight, {unit.cell.subject: [unit]}, session, partial(_fit, sweep, output))
        except (NumericalError, PluginError) as error:
            events.warn(f"{'/'.join(unit.cell.subject)}: {error}", kind="failed")
            return FAILED


def _fittable(entries: Sequence[PlanEntry]) -> list[tuple[PlanEntry, Evaluation]]:
    """Return each evaluation that has a method to fit, with its entry, or raise an `InputError` if there is none."""
    asked = [(entry, each) for entry in entries for each in entry.evaluations if each.method not in (None, GIVEN)]
    if not asked and has_given_scores(entries[0].cell.settings):
        raise InputError("a model that is a file of scores has nothing to fit. Select another with --only.")
    if not asked:
        raise InputError(
            f"{entries[0].evaluations[0].task} has no method to fit. Select a "
            f"{' or '.join(name for name, task in TASKS.items() if task.predicts)} experiment with --only."
        )
    return asked


def _words(entry: PlanEntry, evaluation: Evaluation) -> dict[str, str]:
    """Return a result's value of each key of `--only`, but for its cell's id."""
    row = entry.describe() | vars(evaluation)
    return {key: option_word(row, key) for key in (*_KEYS, *options_of(row))}


def _narrowing(rows: Sequence[Mapping[str, str]], keys: Iterable[str]) -> str:
    """Return lines that offer the values of each of the `keys` in which some rows differ."""
    values = {key: list(dict.fromkeys(filter(None, (row.get(key) for row in rows)))) for key in keys}
    return first_few([f"--only {key}={' or '.join(words[:12])}" for key, words in values.items() if len(words) > 1])


def _only_unit(entries: Sequence[PlanEntry]) -> WorkUnit:
    """Return the one selected method and cell as a work unit. Zero-shot methods count only if no other is selected."""
    asked = _fittable(entries)
    fitted = [(entry, each) for entry, each in asked if not is_zero_shot(entry.cell.settings)] or asked
    count = len({(entry.cell.id, each.task, each.method, each.world) for entry, each in fitted})
    if count > 1:
        rows = [_words(*each) for each in fitted]
        advice = _narrowing(rows, dict.fromkeys(chain(*rows)))
        advice = advice or _narrowing([{"cell": entry.cell.id} for entry, _ in fitted], ["cell"])
        raise InputError(f"this selects {count:,} fits, and `orch fit` saves one. Narrow it with:{advice}")
    return WorkUnit(fitted[0][0].cell, (fitted[0][1],))


def _best_on_val(preflight: Preflight, session: Session) -> dict[str, str]:
    """Return the `_words` of the selected result that does best on validation data, on average over any seeds.

    Raises:
        InputError: If the results are not comparable, or none has a score.
    """
    asked = _fittable(preflight.selected.entries)
    if advice := _narrowing([_words(*each) for each in asked], ["task", "dataset", "world"]):
        raise InputError(f"only results on one task, dataset and world can be compared. Narrow them with:{advice}")
    scores: dict[tuple[str, Evaluation], float | None] = {}

    def validate(source: Source, units: Sequence[WorkUnit]) -> None:
        for unit in units if source.traits.has_vectors else ():
            settings, labels = unit.cell.settings, unit.cell.settings.select_images(source.dataset.labels)
            usable = tuple(each for each in unit.evaluations if each.method and can_validate(labels, settings, each))
            if usable and not source.needs_patches(unit):
                trials = _run_trials(source, WorkUnit(unit.cell, usable))
                scores.update({(unit.cell.id, each): trials.best_score(each) for each in usable})

    embed_all(preflight, preflight.units, session, validate)
    repeats: dict[str, tuple[dict[str, str], list[float]]] = {}
    for entry, evaluation in asked:
        words, score = _words(entry, evaluation), scores.get((entry.cell.id, evaluation))
        if score is not None:
            repeats.setdefault(str(words | dict.fromkeys(REPEATS)), (words, []))[1].append(score)
    if not repeats:
        raise InputError("none of the run's results can be scored on validation data. Give its sweep file, and --only.")
    best, found = max(repeats.values(), key=lambda each: fmean(each[1]))
    count = counted(len(repeats), "result")
    events.note(f"Of {count}, {best['method']} is best on validation data: {fmean(found):.2f}")
    return best


def _run_trials(source: Source, unit: WorkUnit) -> Trials:
    """Run a work unit's trials that are not cached, one after another. An untuned one is its own single trial."""
    trials, code = Trials(unit, source, force=False), source.code_of(unit)
    read = cache(lambda: (source.embeddings(source.layers_of([unit])), source.tables(unit)))
    for trial in chain.from_iterable(trials.rounds()):
        task = CellTask(trial.cell.label, trial.cell.settings, trial.evaluations, True, code, {})
        if code:
            with closing(CellProcess(task, usable_cores(), CELL_SECONDS)) as process:
                trials.add(trial, process.compute(*read()).results)
        else:
            trials.add(trial, task.compute(*read(), "cpu").results)
    return trials


def _fit(sweep: Sweep, output: Path, source: Source, units: Sequence[WorkUnit]) -> None:
    """Fit a work unit whose embeddings exist, save the model, and tell the user what it was fitted on."""
    from tasks.model.fitted_model import FittedModel, fitted_bytes, require_restorable

    (unit,) = units
    embeddings, texts, label = source.embeddings(source.layers_of([unit])), source.tables(unit), unit.cell.label
    encoder = describe_encoder(sweep.models[unit.cell.model], source)
    about = {"dataset": unit.cell.dataset, "encoder": encoder, "orch": __version__}
    if unit.cell.tuned:
        (unit,) = _run_trials(source, unit).winners()
    model = FittedModel.fit(unit.cell.settings, unit.evaluations[0], embeddings, texts, **about)
    if own_method := unit.evaluations[0].plugin:
        code, options = source.code[own_method.reference], own_method.arguments(unit.cell.settings)
        plugin = {"reference": code.reference, "digest": code.digest, "files": list(code.files), "options": options}
        note_method_folder(plugin, code.folder)
        model = replace(model, about={**model.about, "plugin": plugin})
        require_restorable(model, np.hstack([embeddings.part(name)[:_PROBES] for name in model.parts]))
    write_output(output, fitted_bytes(model))
    bias = model.about["bias"]
    has_unseen = model.predicts_pairs and bool((model.candidates & ~model.seen).any())
    if bias is None and has_unseen and fits_on_images(unit.cell.settings):
        events.warn("too few images could be held out to choose a bias, so seen pairs may be favoured")
    if not model.is_calibrated:
        events.warn("no image could be held out, so the probabilities are fitted on training images, and are too sure")
    labels = unit.cell.settings.select_images(source.dataset.labels)
    used, count, keys = len(labels.rows("train")), len(labels.pairs), sweep.datasets[unit.cell.dataset].split_keys()
    if used == count and source.dataset.manifest.made_split:
        unused = f", with no regard to {', '.join(f'`{key}`' for key in keys)}" if keys else ""
        events.note(f"Fitted on all {count:,} images{unused}. --keep-split would fit on a sweep's training images")
    elif used < count and not source.dataset.manifest.made_split and not unit.cell.settings["shots"]:
        events.note(f"Fitted on the {used:,} training images. With `resplit: true`, it is fitted on all {count:,}")
    if model.about["world"] == "closed" and not has_unseen:
        events.note("This closed world has only the pairs that the images show. `world: open` predicts others too")
    numbers = {name: unit.cell.settings[name] for name in (*TUNABLE, *options_of(unit.cell.settings))}
    numbers |= model.about["chosen"] | {"bias": bias}
    words = filter(None, (setting_words(name, number) for name, number in numbers.items()))
    events.note(", ".join([f"{output}: {model.about['method']} of {label}", *words]))
