"""Embedding images or prompts in batches, and storing their vectors. Every command embeds through these functions."""

from collections.abc import Container, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from orchestrator.cache.embeddings import EmbeddingStore
from orchestrator.events import Progress
from orchestrator.execution.backend import Encoders, Images, Replica, task_group
from orchestrator.sources.encoded import ModelCache
from tasks.encoders.interface import Embedded, Part

_PROMPTS_PER_REQUEST = {False: 1024, True: 8192}  # by whether the model has a GPU

Rejected = dict[str, str]  # why each of some inputs could not be embedded, by the input's key


class Output(NamedTuple):
    """A `store` that is to receive one `part` of a `network`'s vectors, for the images whose keys are `lacking`."""

    network: str
    precision: str
    part: Part
    store: EmbeddingStore
    lacking: set[str]


def outputs_of(
    network: str, part: Part, cached: ModelCache, layers: Sequence[int], keys: set[str], *, force: bool = False
) -> list[Output]:
    """Return the outputs of a model whose own is `part`. Each lacks those of `keys` that its store does not hold."""
    stores = [(layer or part, cached.image_store(layer)) for layer in (None, *layers)]
    return [
        Output(network, cached.precision, each, store, keys if force else keys - store.present(keys))
        for each, store in stores
    ]


def lacking_of(outputs: Sequence[Output]) -> set[str]:
    """Return the keys of the images that any of the outputs lacks."""
    return set().union(*(output.lacking for output in outputs))


async def embed_images(
    encoders: Encoders, images: Images, keys: Mapping[int, str], outputs: Sequence[Output], meter: Progress
) -> dict[str, Rejected]:
    """Embed images for the outputs that lack them, and return what each network rejected.

    The batches depend on the order of `keys` alone. Finished vectors are kept even if this ends early.

    Args:
        encoders: The loaded networks.
        images: The image files.
        keys: The cache key of each image to embed, by its row in `images`.
        outputs: Where the vectors go.
        meter: The progress to advance.
    """
    rejected: dict[str, Rejected] = {output.network: {} for output in outputs}
    total, all_rows = meter.total, list(keys)

    async def request(rows: Sequence[int], replica: Replica) -> list[tuple[Output, list[str], Embedded]]:
        decoded, answers = dict[Any, list[Any]](), []
        for network, precision in dict.fromkeys(output[:2] for output in outputs):
            own = [output for output in outputs if output[:2] == (network, precision)]
            places = [place for place, row in enumerate(rows) if any(keys[row] in output.lacking for output in own)]
            if places:
                recipe = encoders.profiles[network].recipe or network
                if recipe not in decoded:
                    decoded[recipe] = await replica.decode(network, images, rows)
                embedded = await replica.call("embed_images", network, places, precision, total, *decoded[recipe])
                answers += [(output, [keys[rows[place]] for place in places], embedded) for output in own]
        return answers

    async def embed(rows: Sequence[int]) -> None:
        for output, batch, embedded in await encoders.run(partial(request, rows)):
            rejected[output.network] |= _store(output.store, batch, embedded, output.part, output.lacking)
        meter.advance(len(rows))
        encoders.count("images", meter.label, len(rows))

    try:
        async with task_group() as group:
            for start in range(0, len(keys), encoders.request_size):
                group.create_task(embed(all_rows[start : start + encoders.request_size]))
    finally:
        for output in outputs:
            output.store.flush()
    return rejected


async def embed_prompts(
    encoders: Encoders, network: str, prompts: Mapping[str, str], store: EmbeddingStore, meter: Progress
) -> Rejected:
    """Embed and store prompts, which are given by their keys, and return the rejected ones."""
    rejected, keys, size = Rejected(), list(prompts), _PROMPTS_PER_REQUEST[encoders.has_gpu]

    async def embed(batch: Sequence[str]) -> None:
        embedded = await encoders.call("embed_texts", network, [prompts[key] for key in batch])
        rejected.update(_store(store, batch, embedded, None, prompts))
        meter.advance(len(batch))
        encoders.count("texts", meter.label, len(batch))

    try:
        async with task_group() as group:
            for start in range(0, len(keys), size):
                group.create_task(embed(keys[start : start + size]))
    finally:
        store.flush()
    return rejected


def _store(
    store: EmbeddingStore, keys: Sequence[str], embedded: Embedded, part: Part, wanted: Container[str]
) -> Rejected:
    """Add one part of the vectors of the inputs with these `keys` to a store, as far as they are `wanted`."""
    usable = [key for place, key in enumerate(keys) if place not in embedded.rejected]
    if rows := [row for row, key in enumerate(usable) if key in wanted]:
        store.add([usable[row] for row in rows], embedded.parts[part][rows])
    return {keys[place]: why for place, why in embedded.rejected.items()}
