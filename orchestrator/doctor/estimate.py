"""A rough estimate of a sweep's time and of the bytes that it writes.

The embedding time is the floating-point operations that a model's size implies, divided by a fraction of the devices'
measured speed. The costs of cells are those of `orchestrator.planning.cost`.
"""

from collections.abc import Iterator, Sequence

from orchestrator.doctor.findings import Finding, Level
from orchestrator.doctor.machines import Machine
from orchestrator.doctor.sweep_needs import SweepNeeds
from orchestrator.planning.cost import RAY_START_SECONDS, cell_seconds, pair_scores, scored_images
from orchestrator.planning.images_read import needs_patches, rows_read
from orchestrator.planning.plan import Subject, WorkUnit
from orchestrator.sources.encoded import EncodedSource
from tasks.datasets.labels import Labels
from tasks.embeddings import prompts_needed
from tasks.encoders.outlook import Outlook
from tasks.errors import counted
from tasks.study.settings import is_zero_shot

# The fraction of a large matrix product's speed that a transformer's forward pass reaches.
_GPU_EFFICIENCY, _CPU_EFFICIENCY = 0.5, 0.8
_RESIZING_SECONDS = 0.0003
_LOAD_SECONDS = 15.0  # to load one model
_PATCHES = 256  # patches per image in Talk2DINO's pooled scores
_RESULT_BYTES, _BYTES_PER_IMAGE = 60_000, 12


class Estimate:
    """The cost of a sweep's work that is not cached yet, on machines that work in parallel.

    It leaves out the forward passes of models whose size is unknown, and datasets whose labels could not be read.
    """

    def __init__(self, needs: SweepNeeds, machines: Sequence[Machine], *, use_gpus: bool) -> None:
        self._needs, self._preflight = needs, needs.preflight
        self._gpus = [gpu for machine in machines for gpu in machine.usable_gpus] if use_gpus else []
        self._cores = max(sum(machine.cores for machine in machines), 1)
        devices = self._gpus or [machine.probe.cpu for machine in machines]
        efficiency = _GPU_EFFICIENCY if self._gpus else _CPU_EFFICIENCY
        self._float32_flops = max(efficiency * sum(device.flops for device in devices), 1.0)
        self._image_flops = max(efficiency * sum(device.best_flops for device in devices), 1.0)
        self._images = self._cells = self.embedding_bytes = self.result_bytes = 0
        self._embedding_seconds, self._cell_seconds = 0.0, RAY_START_SECONDS
        self._loaded, self._unread = set[str](), set[str]()
        for subject, units in self._preflight.units.items():
            if (dataset := self._preflight.labels_of(subject[1])[0]) is None:
                self._unread.add(subject[1])
            elif pending := [unit for unit in units if not self._preflight.is_cached(unit)]:
                if subject[0] in needs.outlooks:
                    self._add_embedding(subject, pending, dataset.labels)
                for unit in pending:
                    self._add_cell(unit, dataset.labels)
        self._embedding_seconds += _LOAD_SECONDS * len(self._loaded)

    def findings(self) -> Iterator[Finding]:
        """Say how long the work will take, and what that leaves out."""
        if unread := ", ".join(sorted(self._unread)):
            yield Finding(Level.WARNING, f"Without their labels, there is no estimate for {unread}")
        if self._cells:
            devices = f"{counted(len(self._gpus), 'GPU')} and {counted(self._cores, 'CPU core')}"
            total = _duration(self._embedding_seconds + self._cell_seconds)
            embedding = f"{_duration(self._embedding_seconds)} to embed {counted(self._images, 'image')}"
            cells = f"{_duration(self._cell_seconds)} for {counted(self._cells, 'cell')}"
            yield Finding(Level.OK, f"Roughly {total} on {devices}, downloads aside: {embedding}, and {cells}")
        elif not unread:
            yield Finding(Level.OK, "Every result is cached")
        if names := ", ".join(sorted(name for name in self._loaded if self._needs.outlooks[name].image_flops is None)):
            yield Finding(Level.WARNING, f"That leaves out the forward passes of {names}, whose size is not known")

    def _add_embedding(self, subject: Subject, units: Sequence[WorkUnit], labels: Labels) -> None:
        outlook, traits = self._needs.outlooks[subject[0]], self._preflight.traits[subject]
        if isinstance(source := self._preflight.sources.get(subject), EncodedSource):
            images, prompts = source.count_lacking_images(units), source.count_lacking_prompts(units)
        else:
            needed = prompts_needed(labels, [(unit.cell.settings, each) for unit in units for each in unit.evaluations])
            images, prompts = len(rows_read(units, labels, traits)), sum(map(len, needed.values()))
        if images or prompts:
            self._loaded.add(subject[0])
        decoding = (self._needs.decoding_seconds.get(subject[1], 0) + _RESIZING_SECONDS) / self._cores
        self._images += images
        self._embedding_seconds += images * max(decoding, (outlook.image_flops or 0) / self._image_flops)
        self._embedding_seconds += prompts * outlook.prompt_flops / self._float32_flops
        self.embedding_bytes += (images * (1 + len(traits.layers)) + prompts) * (4 * outlook.width + 64)

    def _add_cell(self, unit: WorkUnit, labels: Labels) -> None:
        outlook = self._needs.outlooks.get(unit.cell.model, Outlook())
        width = outlook.width if is_zero_shot(unit.cell.settings) else 0
        if needs_patches(unit, self._preflight.traits[unit.cell.subject]):  # the images pass through the model again
            width = _PATCHES * (outlook.width + _PATCHES)
            self._cell_seconds += scored_images(labels) * (outlook.image_flops or 0) / self._image_flops
        self._cells += 1
        self._cell_seconds += len(unit.cell.trials) * cell_seconds(unit, labels, outlook.width) / self._cores
        self._cell_seconds += 2 * width * sum(pair_scores(unit, labels)) / self._float32_flops
        self.result_bytes += len(unit.evaluations) * (_RESULT_BYTES + _BYTES_PER_IMAGE * len(labels.rows("test")))


def _duration(seconds: float) -> str:
    for unit, length in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return counted(round(seconds / length), unit)
    return counted(round(seconds), "second")
