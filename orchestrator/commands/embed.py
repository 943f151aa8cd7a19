"""`orch embed`: from a sweep file to a `precomputed` file for each model and dataset."""

from collections.abc import Sequence
from pathlib import Path

from orchestrator.atomic import require_writable
from orchestrator.commands.prepare import Prepared, prepare
from orchestrator.commands.session import Session
from orchestrator.planning.plan import Subject
from orchestrator.runs.export import Export
from orchestrator.sources.diagnostics import diagnose
from orchestrator.sources.encoded import EncodedSource
from orchestrator.sweepfile.schema import Sweep
from orchestrator.terminal.reporter import Reporter


def run_embed(
    sweep: Sweep,
    output: Path,
    cache_folder: Path,
    session: Session,
    reporter: Reporter,
    *,
    only: Sequence[str] = (),
    force: bool = False,
) -> dict[Subject, str]:
    """Embed what is selected and not cached, write the files, and return why any is missing.

    Raises:
        InputError: Before any work, with every problem that was found.
        StorageError: If a file cannot be written.
    """
    require_writable(output, "--output")
    prepared = prepare(sweep, cache_folder, reporter, only=only, force=force)
    export = Export(output, prepared.selected.jobs(), reporter, force=force)
    export.require_room(prepared.preflight.sources)
    return run_export(export, prepared, session, reporter)


def run_export(export: Export, prepared: Prepared, session: Session, reporter: Reporter) -> dict[Subject, str]:
    """Have an export write each of its subjects, starting Ray if any lacks embeddings. Returns why any failed."""
    preflight, jobs, lacking = prepared.preflight, export.jobs, []
    for warning in preflight.warnings_of(jobs):
        reporter.warn(warning)
    for subject in jobs:
        if (source := preflight.sources.get(subject)) is None:
            export.fail([subject], preflight.problems[subject][0])
        elif isinstance(source, EncodedSource) and export.shortfall(subject, source):
            lacking.append(subject)
        else:
            export.write(subject, source)
    if lacking:
        session.start()
        from orchestrator.execution.exporter import Exporter

        Exporter(export, preflight.sources, session.options, reporter).run(lacking)
    for subject in (subject for subject in jobs if subject not in export.failures):
        for warning in diagnose(preflight.sources[subject], jobs[subject], prepared.cache):
            reporter.warn(warning)
    return export.failures
