"""Writes the folder of embeddings that `orch embed` produces."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator import events
from orchestrator.planning.plan import Subject, WorkUnit
from orchestrator.runs.recorder import Failure
from orchestrator.sources.base import Source
from orchestrator.sources.encoded import EncodedSource, Shortfall
from orchestrator.sources.precomputed import PrecomputedSource
from tasks.encoders.embedding_file import write_embeddings
from tasks.errors import counted
from tasks.filenames import file_name
from tasks.ownership import output_file, require_replaceable


class Export:
    """Writes one `.npz` file per subject, with the embeddings of all its images and of the prompts that it needs.

    Attributes:
        failures: The error message for each subject whose file could not be made.
    """

    def __init__(self, folder: Path, units: Mapping[Subject, Sequence[WorkUnit]], *, force: bool) -> None:
        self.failures: dict[Subject, str] = {}
        self._output, self.units, self._force = folder, units, force

    def shortfall(self, subject: Subject, source: EncodedSource) -> Shortfall:
        """Return the images and prompts that must be embedded before a subject's file can be written."""
        return replace(source.shortfall(self.units[subject], force=self._force, all_images=True), pooled=[])

    def require_room(self, sources: Mapping[Subject, Source]) -> None:
        """Raise an error, before any work starts, if the export would replace a file that is not an earlier export."""
        for subject in self.units:
            if (source := sources.get(subject)) and not _is_source(path := self._path(subject), source):
                require_replaceable(path)

    def write(self, subject: Subject, source: Source) -> None:
        """Write a subject's file. Its embeddings must already have been computed."""
        if _is_source(path := self._path(subject), source):
            return events.note(f"{path}: this is the model's own file, so it stays as it is")
        names = source.dataset.manifest.images
        embeddings = source.embeddings(source.traits.layers)
        prompts = source.prompts(self.units[subject])
        texts = (prompts, source.texts(prompts)) if prompts else None
        with output_file(path) as file:
            images = names, embeddings.vectors
            write_embeddings(
                file, images, texts, source.traits, embeddings.curvature, embeddings.layers, source.model_key()
            )
        lost = "; zero-shot scores need the model itself" if source.traits.zero_shot != "vectors" else ""
        return events.note(f"{path}: {counted(len(names), 'image')}, {counted(len(prompts), 'prompt')}{lost}")

    def fail(self, subjects: Sequence[Subject], error: BaseException) -> None:
        """Record that these subjects failed, and warn unless the same error has already been reported."""
        if (message := Failure.of(error).error) not in self.failures.values():
            events.warn(f"{'/'.join(subjects[0])}: {message}", kind="failed")
        self.failures |= dict.fromkeys(subjects, message)

    def _path(self, subject: Subject) -> Path:
        return self._output / file_name(subject[1]) / f"{file_name(subject[0])}.npz"


def _is_source(path: Path, source: Source) -> bool:
    """Return whether `path` is the precomputed file from which `source` reads its embeddings."""
    return isinstance(source, PrecomputedSource) and path.exists() and path.samefile(source.file.path)
