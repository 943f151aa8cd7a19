"""Calling a function once on every node of a cluster, beside whatever is running there."""

from collections.abc import Callable
from typing import TypeVar

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.execution.resources import Node, live_nodes

T = TypeVar("T")

_SEES_GPUS = {"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}}  # even though the Ray task reserves none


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
