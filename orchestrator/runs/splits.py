"""Builds the tables in which a run's folder keeps the dataset splits that orch made itself."""

from collections.abc import Mapping

import polars as pl

from orchestrator.planning.plan import Subject
from orchestrator.runs.files import SPLITS_FOLDER
from orchestrator.runs.frames import split_frame
from orchestrator.sources.base import Source
from orchestrator.sources.dataset import Dataset
from tasks.filenames import file_name


def split_files(sources: Mapping[Subject, Source]) -> dict[str, pl.DataFrame]:
    """Return the table of each split that orch made, by its path in the run's folder.

    If a model skips different images than the dataset's first model does, its split differs and gets a file of its own.
    """
    files, firsts = {}, dict[str, Dataset]()
    for model, dataset in (
        (subject[0], part) for subject, source in sources.items() for part in source.dataset.originals()
    ):
        if dataset.manifest.made_split:
            first = firsts.setdefault(name := dataset.name, dataset)
            stem = name if dataset.skipped.keys() == first.skipped.keys() else f"{name} for {model}"
            for seed, repeat in dataset.each_split().items():
                path = f"{SPLITS_FOLDER}/{file_name(stem if seed is None else f'{stem}-seed{seed}')}.parquet"
                if path not in files:
                    files[path] = split_frame(repeat.manifest)
    return files
