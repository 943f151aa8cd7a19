"""`orch embed`: embeds a sweep's images and prompts, and writes a `precomputed` file for each model and dataset."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator import events
from orchestrator.commands.session import Session
from orchestrator.execution.embedding_stage import EmbeddingStage
from orchestrator.planning.plan import Subject, WorkUnit
from orchestrator.runs.recorder import Failure
from orchestrator.sources.base import Source
from orchestrator.sources.diagnostics import diagnose
from orchestrator.sources.encoded import EncodedSource, Shortfall
from orchestrator.sources.precomputed import PrecomputedSource
from orchestrator.sources.preflight import Preflight, prepare
from orchestrator.sweepfile.schema import Sweep
from tasks.atomic import require_writable
from tasks.encoders.embedding_file import write_embeddings
from tasks.errors import counted
from tasks.filenames import file_name
from tasks.ownership import output_file, require_replaceable


def run_embed(sweep: Sweep, output: Path, cache: Path, session: Session, *, only: Sequence[str], force: bool) -> bool:
    """Embed what is selected and not cached, write the files, and return whether any could not be made."""
    require_writable(output, "--output")
    preflight = prepare(sweep, cache, only=only, force=force)
    units = {subject: each for subject, each in preflight.units.items() if preflight.traits[subject].has_vectors}
    for model in dict.fromkeys(subject[0] for subject in preflight.units if subject not in units):
        events.note(f"{model} has scores, and no embeddings to write")
    for subject in units:
        if (source := preflight.sources.get(subject)) and (path := _path_of(output, subject, source)):
            require_replaceable(path)
    return Export(output, preflight, units, force=force).write_all(session)


class Export(EmbeddingStage):
    """Writes one `.npz` file per subject, with the embeddings of all its images and of the prompts that it needs."""

    def __init__(
        self, output: Path, preflight: Preflight, units: Mapping[Subject, Sequence[WorkUnit]], *, force: bool
    ) -> None:
        super().__init__(preflight.sources)
        self._output, self._preflight, self._units, self._force = output, preflight, units, force
        self._failures, self._writing = dict[Subject, str](), asyncio.Lock()

    def write_all(self, session: Session) -> bool:
        """Write each subject, starting Ray if any lacks embeddings. Return whether any failed."""
        lacking = []
        for warning in self._preflight.warnings_of(self._units):
            events.warn(warning)
        for subject in self._units:
            if (source := self._sources.get(subject)) is None:
                self._fail([subject], self._preflight.problems[subject][0])
            elif isinstance(source, EncodedSource) and self._shortfall(subject, source):
                lacking.append(subject)
            else:
                self._write(subject, source)
        if work := {self._sources[subject]: self._units[subject] for subject in lacking}:
            with session.workplace(work, [], needs_encoders=True) as workplace:
                self.run(lacking, workplace)
        for subject in (subject for subject in self._units if subject not in self._failures):
            for warning in diagnose(self._sources[subject], self._units[subject], self._preflight.cache):
                events.warn(warning)
        return bool(self._failures)

    def _write(self, subject: Subject, source: Source) -> None:
        """Write the file of a subject whose embeddings exist."""
        if (path := _path_of(self._output, subject, source)) is None:
            return events.note(f"{'/'.join(subject)}: its file would be the model's own file, so that stays as it is")
        names, found = source.dataset.manifest.images, source.embeddings(source.traits.layers)
        texts = (prompts, source.texts(prompts)) if (prompts := source.prompts(self._units[subject])) else None
        with output_file(path) as file:
            images = names, found.vectors
            write_embeddings(file, images, texts, source.traits, found.curvature, found.layers, source.model_key())
        lost = "; zero-shot scores need the model itself" if source.traits.zero_shot != "vectors" else ""
        return events.note(f"{path}: {counted(len(names), 'image')}, {counted(len(prompts), 'prompt')}{lost}")

    def _shortfall(self, subject: Subject, source: EncodedSource) -> Shortfall:
        return replace(source.shortfall(self._units[subject], force=self._force, all_images=True), pooled=[])

    async def _use(self, subject: Subject) -> None:
        async with self._writing:
            await asyncio.to_thread(self._write, subject, self._sources[subject])

    def _fail(self, subjects: Sequence[Subject], error: Exception) -> None:
        if (message := Failure.of(error).error) not in self._failures.values():
            events.warn(f"{'/'.join(subjects[0])}: {message}", kind="failed")
        self._failures |= dict.fromkeys(subjects, message)


def _path_of(output: Path, subject: Subject, source: Source) -> Path | None:
    """Return the path of a subject's file, or None if that is the very file from which `source` reads."""
    path = output / file_name(subject[1]) / f"{file_name(subject[0])}.npz"
    return None if isinstance(source, PrecomputedSource) and path.exists() and path.samefile(source.file.path) else path
