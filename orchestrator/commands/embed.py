"""`orch embed`: embeds a sweep's images and prompts, and writes a `precomputed` file for each model and dataset."""

from collections.abc import Sequence
from pathlib import Path

from orchestrator import events
from orchestrator.commands.prepare import Prepared, prepare
from orchestrator.commands.session import Session
from orchestrator.execution.exporter import Exporter
from orchestrator.planning.plan import Subject
from orchestrator.runs.export import Export
from orchestrator.sources.diagnostics import diagnose
from orchestrator.sources.encoded import EncodedSource
from orchestrator.sweepfile.schema import Sweep
from tasks.atomic import require_writable


def run_embed(
    sweep: Sweep,
    output: Path,
    cache_folder: Path,
    session: Session,
    *,
    only: Sequence[str] = (),
    force: bool = False,
) -> dict[Subject, str]:
    """Embed what is selected and not cached, write the files, and return the error of each subject that failed.

    Raises:
        InputError: Before any work, with every problem that was found.
        StorageError: If a file cannot be written.
    """
    require_writable(output, "--output")
    prepared = prepare(sweep, cache_folder, only=only, force=force)
    export = Export(output, prepared.selected.units(), force=force)
    export.require_room(prepared.preflight.sources)
    return run_export(export, prepared, session)


def run_export(export: Export, prepared: Prepared, session: Session) -> dict[Subject, str]:
    """Write each subject of an export, starting Ray if any lacks embeddings. Return each failed subject's error."""
    preflight, units, lacking = prepared.preflight, export.units, []
    for warning in preflight.warnings_of(units):
        events.warn(warning)
    for subject in units:
        if (source := preflight.sources.get(subject)) is None:
            export.fail([subject], preflight.problems[subject][0])
        elif isinstance(source, EncodedSource) and export.shortfall(subject, source):
            lacking.append(subject)
        else:
            export.write(subject, source)
    if lacking:
        work = {preflight.sources[subject]: units[subject] for subject in lacking}
        with session.workplace(work, [], needs_encoders=True) as workplace:
            Exporter(export, preflight.sources, workplace).run(lacking)
    for subject in (subject for subject in units if subject not in export.failures):
        for warning in diagnose(preflight.sources[subject], units[subject], prepared.cache):
            events.warn(warning)
    return export.failures
