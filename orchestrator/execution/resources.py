"""What the cluster has, and what each actor and cell asks of it."""

from dataclasses import dataclass
from typing import Any, Self

import ray

from orchestrator.execution.inputs import Inputs
from orchestrator.planning.plan import Job
from tasks.catalog import METHODS

_ACTOR_THREADS = 4  # more would contend for Python's lock
_MOST_CELL_THREADS = 8
_WORKER_BYTES = 700 << 20  # a process that has imported torch
_GPU_SHARE = 0.25
_GPU_WORTHY_SCORES = 10**9  # with fewer, a CPU is done before a new process has started CUDA


@dataclass(frozen=True)
class Node:
    """The resources of one machine."""

    cpus: int
    gpus: int
    memory: int
    object_store: int
    accelerator: str | None


@dataclass(frozen=True)
class Resources:
    """The machines that are alive."""

    nodes: tuple[Node, ...]

    @classmethod
    def current(cls) -> Self:
        """Ask Ray."""
        nodes = []
        for resources in (node["Resources"] for node in ray.nodes() if node["Alive"]):
            amounts = (int(resources.get(name, 0)) for name in ("CPU", "GPU", "memory", "object_store_memory"))
            kinds = [name.partition(":")[2] for name in resources if name.startswith("accelerator_type:")]
            cpus, gpus, memory, object_store = amounts
            nodes.append(Node(cpus, gpus, memory, object_store, next(iter(kinds), None)))
        return cls(tuple(nodes))

    @property
    def gpus(self) -> int:
        return sum(node.gpus for node in self.nodes)

    @property
    def cpus(self) -> int:
        return sum(node.cpus for node in self.nodes)

    @property
    def actor_threads(self) -> int:
        """How many threads an encoder computes with, or decodes with if it has a GPU."""
        if self.gpus:
            return max(min(node.cpus // node.gpus for node in self.nodes if node.gpus), 1)
        cpus = max(self._most_cpus, 1)
        return cpus // max(cpus // _ACTOR_THREADS, 1)

    @property
    def actor_slots(self) -> int:
        """How many encoders can run at once."""
        return self.gpus or max(sum(node.cpus // self.actor_threads for node in self.nodes), 1)

    def actor_options(self) -> dict[str, Any]:
        """An encoder on a GPU holds no CPU, so that cells can always run beside it.

        Any encoder takes two requests at once, so that its device does not idle between them.
        """
        devices = {"num_gpus": 1, "num_cpus": 0} if self.gpus else {"num_cpus": self.actor_threads}
        return devices | {"max_concurrency": 2}

    def cell_options(self, job: Job, inputs: Inputs, *, rivals: int) -> dict[str, Any]:
        """The threads, memory and GPU share of a job that runs among `rivals` others."""
        labels = inputs.labels
        threads = max(min(self.cpus // (rivals + 1), self._most_cpus, _MOST_CELL_THREADS), 1)
        visits_pairs = any(e.world == "open" and e.method and not METHODS[e.method].additive for e in job.evaluations)
        scores = len(labels.rows("test")) * labels.shape[0] * labels.shape[1] * visits_pairs
        gpus = _GPU_SHARE if self.gpus and scores >= _GPU_WORTHY_SCORES else 0
        # Points are float64, and a concept's may be copied for its mean.
        memory = _WORKER_BYTES + 3 * inputs.image_bytes + inputs.text_bytes
        # What no machine has would wait for ever.
        fitting = [node for node in self.nodes if node.cpus and node.gpus >= gpus] or self.nodes
        roomiest = max(fitting, key=lambda node: node.memory)
        return {"num_cpus": min(threads, roomiest.cpus), "num_gpus": gpus, "memory": min(memory, roomiest.memory)}

    @property
    def _most_cpus(self) -> int:
        return max(node.cpus for node in self.nodes)
