"""`orch predict`: labels images with a model that `orch fit` saved. It runs in this process, without Ray."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch
from numpy.typing import NDArray
from rich.table import Column, Table

from orchestrator import events
from orchestrator.cache.files import MOST_IMAGE_BYTES
from orchestrator.cache.store import Cache
from orchestrator.commands.output import format_of, require_output
from orchestrator.escaping import csv_text, inert, plain_text
from orchestrator.sources.saved_encoder import find_encoder
from tasks.atomic import write_file
from tasks.datasets.layout import walk
from tasks.encoders.embedding_file import SUFFIXES, EmbeddingFile
from tasks.encoders.interface import Embedded
from tasks.encoders.running.embedder import Embedder
from tasks.errors import InputError, WeightsError, counted, first_few
from tasks.hardware.cards import find_cards
from tasks.hardware.cores import usable_cores
from tasks.hardware.devices import gpu_problem
from tasks.images.decoding import is_image
from tasks.model.saved_model import FittedModel, Guess
from tasks.ownership import require_replaceable, starts_like

FORMATS = {"table": (), "csv": (".csv",), "jsonl": (".jsonl", ".json")}

_BATCH = 64
_COLUMNS = ("image", "rank", *Guess._fields)
_IS_PREDICTIONS = starts_like(
    rb'image,rank,attr,obj,seen,score\n|\{"image": .*, "predictions": |image +attr +obj +pair '
)

Labelled = tuple[str, list[Guess]]


@dataclass(frozen=True)
class PredictOptions:
    """The arguments of `orch predict`."""

    model: Path
    inputs: Sequence[Path]
    top: int
    bias: float | None
    form: str | None
    output: Path | None
    overrides: Sequence[str]
    plugins: Path | None


def predict(options: PredictOptions, store: Cache, stream: TextIO) -> bool:
    """Label every readable image, and return whether any was unreadable. Without `output`, labels go to `stream`.

    Raises:
        InputError: Before any work, if the model, an input or an option is unusable.
    """
    output, form = options.output, format_of(options.form, options.output, FORMATS)
    fitted, passed_over = FittedModel.load(options.model), list[Path]()
    files = list(dict.fromkeys(file for path in options.inputs for file in _files(path, passed_over)))
    if output:
        require_output(output, [options.model, *files])
        require_replaceable(output, "a list of predictions", _IS_PREDICTIONS)
    labelled, flaws = list[Labelled](), list[str]()

    @cache
    def embed() -> Callable[[Sequence[bytes]], Embedded]:
        described = fitted.about.get("encoder", {})
        spec, weights = find_encoder(options.model, described, store, options.overrides, options.plugins)
        device = _device()
        try:
            embedder = Embedder(spec.load(weights, device), device, min(torch.get_num_threads(), usable_cores()))
        except WeightsError as error:
            raise InputError(f"{options.model}: {error}") from None
        return lambda contents: embedder.images(contents, spec.modes()[0])

    def label(names: Sequence[str], vectors: NDArray[np.float32]) -> None:
        labelled.extend(zip(names, fitted.guesses(vectors, options.top, options.bias) if names else (), strict=True))

    for stored in (EmbeddingFile(file) for file in files if file.suffix.lower() in SUFFIXES):
        label(names := sorted(stored.image_names()), stored.images(names))
    images = [file for file in files if file.suffix.lower() not in SUFFIXES]
    with events.progress("Labelling", len(images), "images", fleeting=True) as meter:
        for start in range(0, len(images), _BATCH):
            contents = dict(_read(images[start : start + _BATCH], flaws))
            if names := list(contents):
                embedded = embed()(list(contents.values()))
                flaws += [f"{names[place]} {why}" for place, why in embedded.rejected.items()]
                label([name for place, name in enumerate(names) if place not in embedded.rejected], embedded.vectors)
            meter.advance(len(images[start : start + _BATCH]))
    text = _format_predictions(labelled, form)
    if output:
        write_file(output, text.encode())
    else:
        stream.write(text)
    if others := [str(file) for file in passed_over if file not in (output, options.model, *options.inputs)]:
        events.warn(f"passed over {counted(len(others), 'file')} that cannot be read as an image:{first_few(others)}")
    for flaw in flaws:
        events.warn(flaw, kind="failed")
    return bool(flaws)


def _device() -> torch.device:
    if not torch.cuda.is_available() and not find_cards():
        return torch.device("cpu")
    if problem := gpu_problem():
        events.warn(f"the CPU does the work, as torch cannot use the GPU: {problem}", kind="GPU NOT USED")
        return torch.device("cpu")
    return torch.device("cuda")


def _files(path: Path, passed_over: list[Path]) -> list[Path]:
    """Return `path` if it is no folder, or else the images at any depth in it. Add its other files to `passed_over`."""
    if not path.is_dir():
        return [path]
    found: list[Path] = []
    for file in (
        path.joinpath(*parts) for parts in sorted(walk(path, strict=False), key=lambda parts: (parts[:-1], parts[-1]))
    ):
        if is_image(file):
            found.append(file)
        else:
            passed_over.append(file)
    if not found:
        raise InputError(f"{path}: this folder holds no images.")
    return found


def _read(files: Sequence[Path], flaws: list[str]) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the content of each readable file. Add a message to `flaws` for each of the others."""
    for file in files:
        try:
            if file.stat().st_size > MOST_IMAGE_BYTES or not file.is_file():
                flaws.append(f"{file} is too large, or no ordinary file")
            else:
                yield str(file), file.read_bytes()
        except OSError as error:
            flaws.append(f"{file} cannot be read ({error.strerror})")


def _format_predictions(labelled: Sequence[Labelled], form: str) -> str:
    if form == "jsonl":
        lines = ({"image": name, "predictions": [guess._asdict() for guess in guesses]} for name, guesses in labelled)
        return "".join(json.dumps(line) + "\n" for line in lines)
    rows: list[dict[str, Any]] = [
        {"image": name, "rank": rank, **guess._asdict()}
        for name, guesses in labelled
        for rank, guess in enumerate(guesses, 1)
    ]
    if form == "csv":
        return csv_text(_COLUMNS, rows)
    kinds = {True: "seen", False: "unseen", None: ""}
    table = Table("image", "attr", "obj", "pair", Column("score", justify="right"), box=None, pad_edge=False)
    for row in rows:
        words = [row["image"] if row["rank"] == 1 else "", "" if row["attr"] is None else row["attr"], row["obj"]]
        table.add_row(*(inert(str(word)) for word in words), kinds[row["seen"]], f"{row['score']:.3f}")
    return plain_text(table)
