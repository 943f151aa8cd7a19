"""A rough estimate of a sweep's time and of the bytes that it writes.

The embedding time is the floating-point operations that a model's size implies, divided by a fraction of the devices'
measured speed. The costs of cells are those of `orchestrator.planning.cost`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from orchestrator.doctor.machines import Machine
from orchestrator.doctor.sweep_needs import SweepNeeds
from orchestrator.planning.cost import RAY_START_SECONDS, cell_seconds, pair_scores, scored_images
from orchestrator.planning.images_read import rows_read
from orchestrator.planning.plan import Subject, WorkUnit
from orchestrator.sources.encoded import EncodedSource
from tasks.datasets.labels import Labels
from tasks.embeddings import prompts_needed
from tasks.encoders.outlook import Outlook
from tasks.study.settings import is_zero_shot

# The fraction of a large matrix product's speed that a transformer's forward pass reaches.
_GPU_EFFICIENCY, _CPU_EFFICIENCY = 0.5, 0.8
_RESIZING_SECONDS = 0.0003
_LOAD_SECONDS = 15.0  # to load one model
_PATCHES = 256  # patches per image in Talk2DINO's pooled scores
_RESULT_BYTES, _RESULT_BYTES_PER_IMAGE = 60_000, 12


@dataclass
class WorkEstimate:
    """The work that is not cached yet, and what it will cost.

    The estimate leaves out the forward passes of the `unsized` models, whose size is unknown, and all work on the
    `unread` datasets, whose labels could not be read.
    """

    images: int = 0
    cells: int = 0
    embedding_seconds: float = 0.0
    cell_seconds: float = 0.0
    embedding_bytes: int = 0
    result_bytes: int = 0
    unsized: set[str] = field(default_factory=set)
    unread: set[str] = field(default_factory=set)


class TimeEstimator:
    """An estimator of a sweep's cost on a set of machines that work in parallel."""

    def __init__(self, inputs: SweepNeeds, machines: Sequence[Machine], *, use_gpus: bool) -> None:
        self._inputs, self._estimate, self._loaded = inputs, WorkEstimate(), set[str]()
        self.gpus = [gpu for machine in machines for gpu in machine.usable_gpus] if use_gpus else []
        self.cores = max(sum(machine.cores for machine in machines), 1)
        devices = self.gpus or [machine.probe.cpu for machine in machines]
        efficiency = _GPU_EFFICIENCY if self.gpus else _CPU_EFFICIENCY
        self._float32_flops = max(efficiency * sum(device.flops for device in devices), 1.0)
        self._image_flops = max(efficiency * sum(device.best_flops for device in devices), 1.0)

    def estimate(self) -> WorkEstimate:
        """Return the total cost of the sweep's work units that are not cached."""
        for subject, units in self._inputs.units.items():
            dataset, _ = self._inputs.preflight.labels_of(subject[1])
            if dataset is None:
                self._estimate.unread.add(subject[1])
            elif pending := [unit for unit in units if not self._is_cached(unit)]:
                if subject[0] in self._inputs.outlooks:
                    self._add_embedding(subject, pending, dataset.labels)
                for unit in pending:
                    self._add_cell(unit, dataset.labels)
        if self._estimate.cells:
            self._estimate.cell_seconds += RAY_START_SECONDS
        self._estimate.embedding_seconds += _LOAD_SECONDS * len(self._loaded)
        return self._estimate

    def _is_cached(self, unit: WorkUnit) -> bool:
        source = self._inputs.preflight.sources.get(unit.cell.subject)
        return source is not None and all(
            self._inputs.cache.has_result(source.result_key(unit.cell, evaluation)) for evaluation in unit.evaluations
        )

    def _add_embedding(self, subject: Subject, units: Sequence[WorkUnit], labels: Labels) -> None:
        total, outlook = self._estimate, self._inputs.outlooks[subject[0]]
        images = len(rows_read(units, labels, self._inputs.preflight.traits[subject]))
        needed = prompts_needed(labels, [(unit.cell.settings, each) for unit in units for each in unit.evaluations])
        prompts = sum(map(len, needed.values()))
        if isinstance(source := self._inputs.preflight.sources.get(subject), EncodedSource):
            images = source.count_lacking_images(units)
            prompts = source.count_lacking_prompts(units)
        if not images and not prompts:
            return
        self._loaded.add(subject[0])
        if outlook.image_flops is None:
            total.unsized.add(subject[0])
        decoding = (self._inputs.decoding_seconds.get(subject[1], 0) + _RESIZING_SECONDS) / self.cores
        total.images += images
        total.embedding_seconds += images * max(decoding, (outlook.image_flops or 0) / self._image_flops)
        total.embedding_seconds += prompts * outlook.prompt_flops / self._float32_flops
        total.embedding_bytes += (images + prompts) * (4 * outlook.width + 64)
        layers = self._inputs.preflight.traits[subject].layers
        total.embedding_bytes += images * len(layers) * (4 * outlook.width + 64)

    def _add_cell(self, unit: WorkUnit, labels: Labels) -> None:
        total, outlook = self._estimate, self._inputs.outlooks.get(unit.cell.model, Outlook())
        scored, zero_shot = scored_images(labels), is_zero_shot(unit.cell.settings)
        is_pooled = zero_shot and self._inputs.preflight.traits[unit.cell.subject].zero_shot == "patches"
        seconds, flops = cell_seconds(unit, labels, outlook.width), 0.0
        if zero_shot:
            width = _PATCHES * (outlook.width + _PATCHES) if is_pooled else outlook.width
            flops = 2 * width * sum(pair_scores(unit, labels))
        if is_pooled:  # the patches are not cached, so these images pass through the model again
            total.cell_seconds += scored * (outlook.image_flops or 0) / self._image_flops
        total.cells += 1
        total.cell_seconds += len(unit.cell.trials) * seconds / self.cores + flops / self._float32_flops
        total.result_bytes += len(unit.evaluations) * (
            _RESULT_BYTES + _RESULT_BYTES_PER_IMAGE * len(labels.rows("test"))
        )
