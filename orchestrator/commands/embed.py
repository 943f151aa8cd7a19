"""`orch embed`: embeds a sweep's images and prompts, and writes a `precomputed` file for each model and dataset."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from orchestrator import events
from orchestrator.commands import options
from orchestrator.commands.dispatch import dispatch, target_of
from orchestrator.commands.session import Session
from orchestrator.execution.embedding import Embedding
from orchestrator.planning.plan import Subject, WorkUnit
from orchestrator.ray_options import ENCODER_SECONDS, GPU_WAIT_SECONDS, RayOptions
from orchestrator.request import Request
from orchestrator.sources.base import PrecomputedSource, Source, diagnose
from orchestrator.sources.preflight import Preflight
from orchestrator.sweepfile.schema import Sweep
from orchestrator.termination import FAILED, run_cancellable
from tasks.atomic import file_name, output_file, require_replaceable, require_writable
from tasks.encoders.precomputed import write_embeddings
from tasks.errors import counted, describe_error


def embed(
    file: options.SweepFile,
    output: Annotated[
        Path, typer.Option(metavar="DIR", help="Where DIR/<dataset>/<model>.npz go.", show_default=False)
    ],
    cache: options.CacheFolder = None,
    only: options.Only = None,
    overrides: options.Overrides = None,
    force: Annotated[bool, typer.Option("--force", help="Recompute embeddings that are cached.")] = False,
    local: options.Local = False,
    address: options.Address = None,
    cluster: options.Cluster = None,
    cpu: options.Cpu = False,
    gpu_wait: options.GpuWait = GPU_WAIT_SECONDS,
    encoder_timeout: options.EncoderTimeout = ENCODER_SECONDS,
) -> int:
    on_ray = RayOptions(cpu=cpu, gpu_wait_seconds=gpu_wait, encoder_seconds=encoder_timeout)
    request = Request("embed", file, str(output), cache, only or (), overrides or (), force=force, ray=on_ray)
    return dispatch(request, target_of(request, local=local, address=address, cluster=cluster))


def run(request: Request, load: Callable[[], Sweep]) -> int:
    """Embed what is selected and not cached, write the files, and return the exit status."""
    sweep, output = load(), Path(str(request.folder)).expanduser()
    require_writable(output, "--output")
    with Session(request.ray) as session:
        preflight = session.prepare(sweep, request)
        units = {subject: each for subject, each in preflight.units.items() if preflight.traits[subject].has_vectors}
        for model in dict.fromkeys(subject[0] for subject in preflight.units if subject not in units):
            events.note(f"{model} has scores, and no embeddings to write")
        for subject in units:
            if (source := preflight.sources.get(subject)) and (path := _path_of(output, subject, source)):
                require_replaceable(path)
        return embed_all(preflight, units, session, partial(_write, output), force=request.force)


def embed_all(
    preflight: Preflight,
    units: Mapping[Subject, Sequence[WorkUnit]],
    session: Session,
    use: Callable[[Source, Sequence[WorkUnit]], None],
    *,
    force: bool = False,
) -> int:
    """Embed all of each subject's images, and its work units' prompts, and `use` them. Return the exit status."""
    for warning in preflight.warnings_of(units):
        events.warn(warning)
    failures = {subject: preflight.problems[subject][0] for subject in units if subject not in preflight.sources}
    work = {preflight.sources[subject]: each for subject, each in units.items() if subject not in failures}
    if passes := session.plan_passes(work, force=force, all_images=True):
        with session.backend({}, passes) as backend:
            run_cancellable((embedding := Embedding(backend)).run(passes))
        failures |= embedding.failures
    for message, subject in {describe_error(error): subject for subject, error in reversed(failures.items())}.items():
        events.warn(f"{'/'.join(subject)}: {message}", kind="failed")
    for source, each in work.items():
        if each[0].cell.subject not in failures:
            for warning in diagnose(source, each):  # it raises at a leak, so it comes first
                events.warn(warning)
            use(source, each)
    session.notices.repeat()
    return FAILED if failures else 0


def _write(output: Path, source: Source, units: Sequence[WorkUnit]) -> None:
    """Write the `.npz` file of a subject whose embeddings exist."""
    subject = units[0].cell.subject
    if (path := _path_of(output, subject, source)) is None:
        return events.note(f"{'/'.join(subject)}: its file would be the model's own file, so that stays as it is")
    names, found = source.dataset.manifest.images, source.embeddings(source.traits.layers)
    texts = (prompts, source.texts(prompts)) if (prompts := source.prompts(units)) else None
    with output_file(path) as file:
        images = names, found.vectors
        write_embeddings(file, images, texts, source.traits, found.curvature, found.layers, source.model_key())
    lost = "; zero-shot scores need the model itself" if source.traits.zero_shot != "vectors" else ""
    return events.note(f"{path}: {counted(len(names), 'image')}, {counted(len(prompts), 'prompt')}{lost}")


def _path_of(output: Path, subject: Subject, source: Source) -> Path | None:
    """Return the path of a subject's file, or None if that is the very file from which `source` reads."""
    path = output / file_name(subject[1]) / f"{file_name(subject[0])}.npz"
    return None if isinstance(source, PrecomputedSource) and path.exists() and path.samefile(source.file.path) else path
