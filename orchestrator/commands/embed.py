"""`orch embed`: embeds a sweep's images and prompts, and writes a `precomputed` file for each model and dataset."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from orchestrator import events
from orchestrator.commands.session import Session
from orchestrator.execution.embedding import Embedding
from orchestrator.interrupts import run_cancellable
from orchestrator.planning.plan import Subject, WorkUnit
from orchestrator.runs.recorder import Failure
from orchestrator.sources.base import Source
from orchestrator.sources.diagnostics import diagnose
from orchestrator.sources.precomputed import PrecomputedSource
from orchestrator.sources.preflight import Preflight
from orchestrator.sweepfile.schema import Sweep
from tasks.atomic import require_writable
from tasks.encoders.embedding_file import write_embeddings
from tasks.errors import counted
from tasks.filenames import file_name
from tasks.ownership import output_file, require_replaceable


def run_embed(sweep: Sweep, output: Path, cache: Path, session: Session, *, only: Sequence[str], force: bool) -> bool:
    """Embed what is selected and not cached, write the files, and return whether any could not be made."""
    require_writable(output, "--output")
    preflight = session.prepare(sweep, cache, only=only, force=force)
    units = {subject: each for subject, each in preflight.units.items() if preflight.traits[subject].has_vectors}
    for model in dict.fromkeys(subject[0] for subject in preflight.units if subject not in units):
        events.note(f"{model} has scores, and no embeddings to write")
    for subject in units:
        if (source := preflight.sources.get(subject)) and (path := _path_of(output, subject, source)):
            require_replaceable(path)
    return embed_all(preflight, units, session, partial(_write, output), force=force)


def embed_all(
    preflight: Preflight,
    units: Mapping[Subject, Sequence[WorkUnit]],
    session: Session,
    use: Callable[[Source, Sequence[WorkUnit]], None],
    *,
    force: bool = False,
) -> bool:
    """Embed all of each subject's images, and its work units' prompts, and `use` them. Return whether any failed."""
    for warning in preflight.warnings_of(units):
        events.warn(warning)
    failures = {subject: preflight.problems[subject][0] for subject in units if subject not in preflight.sources}
    work = {preflight.sources[subject]: each for subject, each in units.items() if subject not in failures}
    if passes := session.plan_passes(work, force=force, all_images=True):
        with session.backend({}, passes) as backend:
            run_cancellable((embedding := Embedding(backend)).run(passes))
        failures |= embedding.failures
    for message, subject in {Failure.of(error).error: subject for subject, error in reversed(failures.items())}.items():
        events.warn(f"{'/'.join(subject)}: {message}", kind="failed")
    for source, each in work.items():
        if each[0].cell.subject not in failures:
            use(source, each)
            for warning in diagnose(source, each):
                events.warn(warning)
    session.notices.repeat()
    return bool(failures)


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
