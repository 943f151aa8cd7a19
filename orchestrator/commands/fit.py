"""`orch fit`: fits one method of one cell, and saves it as a file with which `orch predict` labels new images."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from orchestrator import __version__, events
from orchestrator.commands import options
from orchestrator.commands.dispatch import dispatch, target_of
from orchestrator.commands.embed import embed_all
from orchestrator.commands.output import require_output
from orchestrator.commands.session import Session
from orchestrator.exit_status import FAILED
from orchestrator.planning.plan import PlanEntry, WorkUnit
from orchestrator.planning.wording import option_word, setting_words
from orchestrator.ray_options import ENCODER_SECONDS, GPU_WAIT_SECONDS, RayOptions
from orchestrator.request import Request
from orchestrator.runs.trials import Trials
from orchestrator.sources.base import Source
from orchestrator.sources.saved_encoder import describe_encoder, note_method_folder
from orchestrator.sweepfile.schema import Sweep
from tasks.errors import InputError, NumericalError, first_few
from tasks.ownership import write_output
from tasks.plugins import installed, read_code
from tasks.study.axes import CATEGORIES, REPEATS, TUNABLE
from tasks.study.methods import GIVEN
from tasks.study.settings import fits_on_images, has_given_scores, is_zero_shot
from tasks.study.tasks import TASKS

_KEYS = ("experiment", "task", "model", "dataset", *CATEGORIES, *REPEATS, "world", "method")
_PROBES = 32  # how many images show whether a saved plug-in comes back as it was


def fit(
    file: options.SweepFile,
    output: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")] = Path("model.safetensors"),
    cache: options.CacheFolder = None,
    only: options.Only = None,
    overrides: options.Overrides = None,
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
    return dispatch(request, target_of(request, local=local, address=address, cluster=cluster))


def run(request: Request, load: Callable[[], Sweep]) -> int:
    """Fit and save the one selected method, computing any missing embeddings first. Return the exit status.

    A dataset that a sweep would split is fitted on whole, unless `--keep-split` is given or `--only` selects one split.

    Raises:
        InputError: Before any work, if the input is unusable or the selection is not exactly one method of one cell.
    """
    sweep, output = load(), Path(str(request.folder)).expanduser()
    require_output(output)
    if not request.keep_split and not any(option.strip().startswith("split_seed") for option in request.only):
        whole = {name: spec.for_fitting() for name, spec in sweep.datasets.items()}
        sweep = sweep.model_copy(update={"datasets": whole})
    with Session(request.ray) as session:
        preflight = session.prepare(sweep, request)
        unit = _only_unit(preflight.selected.entries)
        if (source := preflight.sources.get(unit.cell.subject)) and source.needs_patches(unit):
            raise InputError(
                f"the zero-shot scores of {unit.cell.model!r} need patches, which a fitted file cannot use."
            )
        if own_method := unit.evaluations[0].method_entry.arguments.get("method"):
            read_code(own_method.reference, sweep.code_folder, [["state_dict"], ["load_state_dict"]])
        try:
            with installed(source.code_of(unit) if source else []):
                return embed_all(preflight, {unit.cell.subject: [unit]}, session, partial(_fit, sweep, output))
        except NumericalError as error:
            events.warn(f"{'/'.join(unit.cell.subject)}: {error}", kind="failed")
            return FAILED


def _only_unit(entries: Sequence[PlanEntry]) -> WorkUnit:
    """Return the one selected method and cell as a work unit. Zero-shot methods count only if no other is selected."""
    asked = [(entry, e) for entry in entries for e in entry.evaluations if e.method not in (None, GIVEN)]
    fitted = [(entry, e) for entry, e in asked if not is_zero_shot(entry.cell.settings)] or asked
    if not fitted and has_given_scores(entries[0].cell.settings):
        raise InputError("a model that is a file of scores has nothing to fit. Select another with --only.")
    if not fitted:
        raise InputError(
            f"{entries[0].evaluations[0].task} has no method to fit. Select a "
            f"{' or '.join(name for name, task in TASKS.items() if task.predicts)} experiment with --only."
        )
    if (count := len({(entry.cell.id, e.task, e.method, e.world) for entry, e in fitted})) > 1:
        rows = [entry.describe() | vars(evaluation) for entry, evaluation in fitted]
        values = {
            key: list(dict.fromkeys(filter(None, (option_word(row, key) for row in rows)))) for key in (*_KEYS, "cell")
        }
        keys = [key for key in _KEYS if len(values[key]) > 1] or ["cell"]
        options = [f"--only {key}={' or '.join(values[key][:12])}" for key in keys]
        raise InputError(f"this selects {count:,} fits, and `orch fit` saves one. Narrow it with:{first_few(options)}")
    entry, evaluation = fitted[0]
    return WorkUnit(entry.cell, (evaluation,))


def _fit(sweep: Sweep, output: Path, source: Source, units: Sequence[WorkUnit]) -> None:
    """Fit a work unit whose embeddings exist, save the model, and tell the user what it was fitted on."""
    from tasks.model.evaluate import evaluate_trial
    from tasks.model.fitted_file import fitted_bytes, require_restorable
    from tasks.model.fitted_model import FittedModel

    (unit,) = units
    embeddings, texts, label = source.embeddings(source.layers_of([unit])), source.tables(unit), unit.cell.label
    encoder = describe_encoder(sweep.models[unit.cell.model], source)
    about = {"dataset": unit.cell.dataset, "encoder": encoder, "orch": __version__}
    if unit.cell.tuned:
        trials = Trials(unit, source, force=False)
        for trial in trials.lacking():
            trials.add(trial, evaluate_trial(trial.cell.settings, trial.evaluations, embeddings, texts))
        (unit,) = trials.winners()
    model = FittedModel.fit(unit.cell.settings, unit.evaluations[0], embeddings, texts, **about)
    if own_method := unit.evaluations[0].method_entry.arguments.get("method"):
        code, options = source.code[own_method.reference], own_method.arguments(model.about["chosen"])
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
    numbers = {name: unit.cell.settings[name] for name in TUNABLE} | model.about["chosen"] | {"bias": bias}
    words = filter(None, (setting_words(name, number) for name, number in numbers.items()))
    events.note(", ".join([f"{output}: {model.about['method']} of {label}", *words]))
