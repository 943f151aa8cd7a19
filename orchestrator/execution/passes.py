"""Planning the passes of a command. A pass loads some networks, and decodes each image that they lack only once."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import psutil

from orchestrator.cache.keys import digest_of
from orchestrator.execution.batches import Output, outputs_of
from orchestrator.execution.networks import Network
from orchestrator.sources.encoded import CacheMisses
from tasks.hardware.cards import usable_cores

MOST_WEIGHTS_TOGETHER = 10 << 30  # bytes
CORES_PER_ACTOR = 4  # more would contend for Python's global interpreter lock


class Pass(NamedTuple):
    """Some `networks` to load together, and the cache `misses` of each subject that they serve."""

    networks: list[Network]
    misses: list[CacheMisses]

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(each.subject[0] for each in self.misses))

    def by_dataset(self) -> dict[str, list[CacheMisses]]:
        found: dict[str, list[CacheMisses]] = {}
        for each in self.misses:
            found.setdefault(each.subject[1], []).append(each)
        return found

    def count_images(self) -> int:
        """Return how many images the pass decodes to embed them. Datasets may share some, unless they are forced."""
        return len({(each.forced and each.subject[1], key) for each in self.misses for key in each.images})

    def network_of(self, misses: CacheMisses) -> Network:
        return next(network for network in self.networks if misses.subject[0] in network.outputs)

    def outputs_of(self, misses: CacheMisses) -> list[Output]:
        """Return the stores that are to receive a subject's image vectors, each with what it lacks by now."""
        network, source = self.network_of(misses), misses.source
        part = network.outputs[misses.subject[0]]
        return outputs_of(network.name, part, source.cached, source.spec.layers, misses.images, force=misses.forced)


def plan_passes(misses: Iterable[CacheMisses], *, on_gpu: bool) -> list[Pass]:
    """Group cache misses into passes.

    Models that differ in their pooling or layers alone are one network. Networks share a pass if the sweep file gives
    them the same sizes and statistics under `preprocess`, and if their weights fit into memory together.
    """
    by_network: dict[str, list[CacheMisses]] = {}
    for each in misses:
        spec, identity = each.source.spec, dict(each.source.weights.identity, pooling=None)
        key = digest_of([spec.encoder, identity, spec.preprocess.model_dump(), spec.precision, spec.decoder])
        by_network.setdefault(key, []).append(each)
    replicas = 1 if on_gpu else max(usable_cores() // CORES_PER_ACTOR, 1)
    room = min(MOST_WEIGHTS_TOGETHER, psutil.virtual_memory().total // 2 // replicas)
    passes: list[Pass] = []
    for alone in map(pass_of_one, by_network.values()):
        if shared := next((earlier for earlier in passes if _can_share(earlier, alone, room)), None):
            shared.networks.extend(alone.networks)
            shared.misses.extend(alone.misses)
        else:
            passes.append(alone)
    return passes


def pass_of_one(misses: Sequence[CacheMisses]) -> Pass:
    """Return the pass of the one network that serves all these misses."""
    first = misses[0].source
    poolings = {each.subject[0]: each.source.weights.identity.get("pooling") for each in misses}
    outputs = {model: None if name == poolings[misses[0].subject[0]] else name for model, name in poolings.items()}
    layers = tuple(sorted({layer for each in misses for layer in each.source.spec.layers}))
    precisions = {each.source.cached.precision for each in misses if each.images or each.pooled}
    spec = first.spec.model_copy(update={"layers": layers})
    return Pass([Network(misses[0].subject[0], spec, first.weights, outputs, precisions)], list(misses))


def _can_share(first: Pass, second: Pass, room: int) -> bool:
    networks = [*first.networks, *second.networks]
    preprocess = networks[0].spec.preprocess
    if not preprocess.is_whole or any(n.spec.runs_own_code or n.spec.preprocess != preprocess for n in networks):
        return False
    ours, theirs = ({each.subject[1] for each in one.misses if each.images} for one in (first, second))
    return bool(ours & theirs) and sum(network.spec.size(network.weights) for network in networks) <= room
