"""The cluster's nodes: their resources, what each actor and cell requests of those, and running a check on each."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
from ray.exceptions import (
    NodeDiedError,
    ObjectLostError,
    OutOfMemoryError,
    RayActorError,
    RayError,
    TaskUnschedulableError,
    WorkerCrashedError,
)
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.execution.computing import CellTask
from orchestrator.execution.passes import CORES_PER_ACTOR
from orchestrator.ray_options import RayOptions
from tasks.datasets.labels import Labels
from tasks.errors import LimitError

# The errors that mean that a process or a node was lost, rather than that the work itself failed.
CRASHES = (WorkerCrashedError, RayActorError, NodeDiedError, ObjectLostError, OutOfMemoryError, TaskUnschedulableError)
ATTEMPTS = 3  # the driver retries lost work itself, because Ray retries a lack of memory without limit

_MOST_CELL_THREADS = 8
_WORKER_BYTES = 700 << 20  # the memory of a process that has imported torch
_GPU_SHARE = 0.25
_GPU_WORTHY_SCORES = 10**9  # with fewer scores, a CPU finishes before a new process has started CUDA
_REFRESH_SECONDS = 1.0
_SEES_GPUS = {"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}}  # even though the Ray task reserves none
T = TypeVar("T")


class GaveUpError(LimitError):
    """A process died in every attempt. `what` names the process in the message, such as "its worker"."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} died {ATTEMPTS} times. It ran out of memory, hung beyond its time, or lost its node; "
            "the traceback has Ray's account."
        )


@dataclass(frozen=True)
class Node:
    """The resources of one machine."""

    id: str
    address: str
    cpus: int
    gpus: int
    memory: int
    object_store: int
    accelerator: str | None


def live_nodes() -> list[Node]:
    """Return the nodes that Ray reports as alive."""
    nodes = []
    for node in (node for node in ray.nodes() if node["Alive"]):
        resources = node["Resources"]
        cpus, gpus, memory, store = (int(resources.get(n, 0)) for n in ("CPU", "GPU", "memory", "object_store_memory"))
        kinds = [name.partition(":")[2] for name in resources if name.startswith("accelerator_type:")]
        nodes.append(
            Node(node["NodeID"], node["NodeManagerAddress"], cpus, gpus, memory, store, next(iter(kinds), None))
        )
    return nodes


class Resources:
    """The resources of the nodes that are alive, refreshed from Ray at most once a second.

    Attributes:
        known: Every node that has been seen alive, by id.
        faulty: The ids of the nodes where torch could not use a GPU.
        wants_gpus: Whether encoders run on GPUs. On a cluster they do even if it has none yet.
    """

    def __init__(self, options: RayOptions) -> None:
        self.options, self.known = options, dict[str, Node]()
        self.faulty: set[str] = set()
        self._nodes, self._refreshed_at = list[Node](), -_REFRESH_SECONDS
        self.wants_gpus = not options.cpu and (options.address is not None or bool(self.gpus))

    @property
    def nodes(self) -> list[Node]:
        if time.monotonic() - self._refreshed_at >= _REFRESH_SECONDS:
            self._nodes, self._refreshed_at = live_nodes(), time.monotonic()
            self.known |= {node.id: node for node in self._nodes}
        return self._nodes

    @property
    def gpus(self) -> int:
        """The number of GPUs that may be used, which is 0 under `--cpu`."""
        return 0 if self.options.cpu else sum(node.gpus for node in self.nodes)

    @property
    def usable_gpus(self) -> int:
        """The number of GPUs on nodes that are not known to be faulty."""
        return sum(node.gpus for node in self.nodes if node.id not in self.faulty)

    @property
    def cpus(self) -> int:
        return sum(node.cpus for node in self.nodes)

    @property
    def actor_slots(self) -> int:
        """How many encoders can run at once."""
        return sum(node.gpus if self.wants_gpus else node.cpus // self._actor_cpus for node in self.nodes)

    def actor_options(self) -> dict[str, Any]:
        """Return the Ray options of an encoder actor.

        An actor on a GPU reserves no CPU, so that decoding and cells can run beside it. Every actor takes several
        calls at once, so that its device does not idle between them.
        """
        devices = {"num_gpus": 1, "num_cpus": 0} if self.wants_gpus else {"num_cpus": self._actor_cpus}
        options: dict[str, Any] = devices | {"max_concurrency": 3}
        if self.faulty and self.usable_gpus:
            options["label_selector"] = {"ray.io/node-id": f"!in({','.join(sorted(self.faulty))})"}
            options["fallback_strategy"] = [{"label_selector": {}}]  # in case the other nodes leave
        return options

    def cell_options(
        self, task: CellTask, labels: Labels, image_bytes: int, text_bytes: int, *, waiting: int
    ) -> dict[str, Any]:
        """Return the cores, GPU share and memory of a cell with vectors of these sizes, while others are `waiting`."""
        visits_pairs = any(
            e.world == "open" and (e.method_entry.visits_every_pair or e.plugin) for e in task.evaluations
        )
        scores = len(labels.rows("test")) * labels.shape[0] * labels.shape[1] if visits_pairs else 0
        with_gpus = [
            node for node in self.nodes if node.cpus and node.gpus and self.gpus and scores >= _GPU_WORTHY_SCORES
        ]
        # Ask for no more than the largest node has, or the Ray task would wait forever.
        largest = max(with_gpus or self.nodes, key=lambda node: (node.cpus > 0, node.memory))
        threads = max(min(self.cpus // (waiting + 1), largest.cpus, _MOST_CELL_THREADS), 1)
        # Points are float64, and a concept's points may be copied to compute their mean. On one thread, the paper's
        # methods copy only a few prompts at a time. Their requests are then equal, so Ray starts them in their order.
        text_copies = 0 if threads == 1 and all(each.method_entry.in_paper for each in task.evaluations) else 1
        text_copies = 3 if task.settings["source"] else text_copies
        memory = _WORKER_BYTES + 3 * image_bytes + text_copies * text_bytes
        return {"num_cpus": threads, "num_gpus": _GPU_SHARE if with_gpus else 0, "memory": min(memory, largest.memory)}

    def can_place(self, options: dict[str, Any], among: Sequence[Node]) -> bool:
        """Return whether one of some nodes is still alive, and has the resources in `options`."""
        cpus, gpus, memory = options["num_cpus"], options["num_gpus"], options["memory"]
        return any(n in among and n.cpus >= cpus and n.gpus >= gpus and n.memory >= memory for n in self.nodes)

    @property
    def _actor_cpus(self) -> int:
        """The cores per CPU actor, chosen to split the smallest node evenly into parts of about `CORES_PER_ACTOR`."""
        cpus = min((node.cpus for node in self.nodes if node.cpus), default=1)
        return cpus // max(cpus // CORES_PER_ACTOR, 1)


def on_every_node(function: Callable[[Node, bool], T], seconds: float) -> dict[Node, T | Exception]:
    """Call `function(node, is_driver_node)` on every live node, and return each node's result or error.

    The driver's node comes first. A node that does not answer within about `seconds` gets a timeout error.
    """
    driver_node = ray.get_runtime_context().get_node_id()
    task = ray.remote(num_cpus=0, max_retries=0, max_calls=1, runtime_env=_SEES_GPUS)(lambda *given: function(*given))
    calls = {
        node: task.options(
            name=f"examine {node.address}", scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False)
        ).remote(node, node.id == driver_node)
        for node in sorted(live_nodes(), key=lambda node: (node.id != driver_node, node.address))
    }
    ray.wait(list(calls.values()), num_returns=len(calls), timeout=seconds)
    answers: dict[Node, T | Exception] = {}
    for node, call in calls.items():
        try:
            answers[node] = ray.get(call, timeout=1)
        except RayError as error:
            answers[node] = getattr(error, "cause", error)
            ray.cancel(call, force=True)
    return answers
