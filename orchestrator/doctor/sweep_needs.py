"""Checking a sweep's weights and datasets, without downloading weights or reading more than a sample of images."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rich.filesize import decimal

from orchestrator.cache.store import Cache
from orchestrator.doctor.findings import Finding, Level
from orchestrator.doctor.machines import Machine
from orchestrator.planning.selection import Selection
from orchestrator.sources.dataset import Dataset, listed
from orchestrator.sources.preflight import Preflight
from orchestrator.sweepfile.schema import Sweep
from tasks.encoders.base import EncoderSpec, Lookup
from tasks.encoders.outlook import Outlook
from tasks.errors import InputError, NotDownloadedError, NotFetchedError, WeightsError, counted
from tasks.images.decoding import BadImageError, decode

_SAMPLES = 50


class SweepNeeds:
    """The models, datasets and work units that the selected part of a sweep needs.

    Attributes:
        preflight: What is known of the sweep's files without reading images or downloading weights.
        outlooks: The downloads and the cost of each model that is run.
        decoding_seconds: How long an image of each dataset takes to read and decode, once `check_data` has run.
    """

    def __init__(self, sweep: Sweep, only: Sequence[str], cache: Cache, *, on_gpu: bool) -> None:
        self._sweep, self._subjects = sweep, Selection.parse(only, sweep).subjects(sweep)
        self.outlooks: dict[str, Outlook] = {}
        self.decoding_seconds: dict[str, float] = {}
        self._weight_errors: dict[str, str] = {}
        for name in dict.fromkeys(model for model, _ in self._subjects):
            if isinstance(spec := sweep.models[name], EncoderSpec):
                try:
                    self.outlooks[name] = spec.outlook(Lookup(cache.file_digest, cache.downloads, online=True))
                except WeightsError as error:
                    self.outlooks[name], self._weight_errors[name] = Outlook(), f"model {name!r}: {error}"
        self.preflight = Preflight(sweep, only, cache, on_gpu=on_gpu)

    def check_models(self, machines: Sequence[Machine]) -> Iterator[Finding]:
        """Report whether each model's weights are present, or can be downloaded by the machines that need them."""
        dataset_problems = {
            str(problem) for name in self._sweep.datasets for problem in self.preflight.labels_of(name)[1]
        }
        for name in dict.fromkeys(model for model, _ in self._subjects):
            found = self.preflight.problems_of(subject for subject in self._subjects if subject[0] == name)
            problems = [
                str(each)
                for each in found
                if not isinstance(each, NotDownloadedError) and str(each) not in dataset_problems
            ]
            problems = [self._weight_errors[name]] if name in self._weight_errors else problems
            outlook, sizes = self.outlooks.get(name, Outlook()), {}
            for machine in machines:
                for file in (*outlook.hub_files, *outlook.worker_files):
                    if isinstance(answer := machine.downloads.get(file), str):
                        problems.append(f"model {name!r}, on {machine.name}: {answer}.")
                    elif answer is not None:
                        sizes[file] = answer
            if problems:
                yield from (Finding(Level.PROBLEM, problem) for problem in problems)
            elif sizes:
                yield Finding(Level.OK, f"{name}: its weights can be downloaded ({decimal(sum(sizes.values()))})")
            else:
                yield Finding(Level.OK, f"{name}: its files are at hand")

    def check_data(self) -> Iterator[Finding]:
        """Report whether each dataset's labels, and a sample of its images, can be read."""
        for name in dict.fromkeys(dataset for _, dataset in self._subjects):
            dataset, problems = self.preflight.labels_of(name)
            for problem in problems:
                if isinstance(problem, NotFetchedError):
                    yield Finding(Level.WARNING, f"{problem} A sweep downloads it, and so does `orch data check`.")
                else:
                    yield Finding(Level.PROBLEM, str(problem))
            if dataset:
                is_embedded = any(model in self.outlooks for model, used in self._subjects if used == name)
                is_packed = any(part.manifest.packed for part in dataset.originals())
                labelled = Finding(Level.OK, f"{name}: {counted(len(dataset.manifest.images), 'labelled image')}")
                yield self._sample(dataset, labelled) if is_embedded and not is_packed else labelled
                yield from (Finding(Level.WARNING, warning) for warning in dataset.warnings)

    def _sample(self, dataset: Dataset, labelled: Finding) -> Finding:
        """Decode a sample of a dataset's images, record the median time, and add the outcome to `labelled`."""
        names, flaws, times = dataset.manifest.images, {}, []
        rows = range(0, len(names), max(len(names) // _SAMPLES, 1))[:_SAMPLES]
        for row in rows:
            began = time.perf_counter()
            try:
                if image := dataset.image(row):
                    decode(image[1]())
                    times.append(time.perf_counter() - began)
                else:
                    flaws[names[row]] = "is missing"
            except (BadImageError, InputError, OSError) as error:
                flaws[names[row]] = str(error)
        self.decoding_seconds[dataset.name] = sorted(times)[len(times) // 2] if times else 0.0
        if not flaws:
            return replace(labelled, text=f"{labelled.text}; a sample of {len(rows)} can be read")
        is_allowed = self._sweep.skips_bad_images(dataset.name) and len(flaws) < len(rows)
        text = f"{labelled.text}; {len(flaws)} of a sample of {len(rows)} cannot be used. `orch data check` lists all:"
        return Finding(Level.WARNING if is_allowed else Level.PROBLEM, text + listed(dict(list(flaws.items())[:3])))
