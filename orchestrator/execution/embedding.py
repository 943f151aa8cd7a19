"""Running passes, which fill the embedding cache. No cache key changes once the first has started."""

import asyncio
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from orchestrator import events
from orchestrator.events import Progress
from orchestrator.execution.backend import Backend, Encoders, Images, task_group
from orchestrator.execution.batches import Output, Rejected, embed_images, embed_prompts, lacking_of
from orchestrator.execution.passes import Pass, pass_of_one
from orchestrator.planning.images_read import Readers, embedding_stages
from orchestrator.planning.plan import Subject, WorkUnit
from orchestrator.sources.dataset import listed
from orchestrator.sources.encoded import CacheMisses
from tasks.atomic import StorageError
from tasks.errors import InputError, WeightsError, counted, describe_error


class Embedding:
    """A runner of passes. A subclass may override `ready`, `pool` and `fail`, to use the vectors as they come.

    Attributes:
        failures: The error of each subject that could not be embedded.
        timings: A record of the work for each subject that was embedded, for `run.json`.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend, self.failures, self.timings = backend, dict[Subject, Exception](), list[dict[str, Any]]()

    def ready(self, units: Sequence[WorkUnit]) -> None:
        """React to work units whose vectors have all been stored. It may be told of one more than once."""

    async def pool(self, encoders: Encoders, network: str, misses: CacheMisses) -> None:
        """Run a subject's work units that pool patches, while its network is loaded."""

    def fail(self, subjects: Sequence[Subject], error: Exception) -> None:
        """Record that some subjects of one model could not be embedded."""
        cause = getattr(error, "cause", error)  # Ray wraps a worker's error
        if isinstance(cause, WeightsError):
            cause.args = (f"model {subjects[0][0]!r}: {cause}",)
        self.failures |= dict.fromkeys(subjects, error)

    async def run(self, passes: Iterable[Pass]) -> None:
        """Run passes, as many at once as the backend has devices for. An error fails only the subjects that it affects.

        Raises:
            StorageError: If a file cannot be stored. Going on would only waste work.
        """
        async with task_group() as group:
            for each in passes:
                group.create_task(self._run_pass(each))

    async def set_aside_changed(self, passes: Iterable[Pass]) -> None:
        """Load the one model of each pass, and set aside its cache unless it is the model that filled it."""
        await asyncio.gather(*map(self._compare_with_cache, passes))

    async def _compare_with_cache(self, this: Pass) -> None:
        (network,), (model,), cached = this.networks, this.models, this.misses[0].source.cached
        try:
            async with self.backend.encoders(this.networks) as encoders:
                profile = encoders.profiles[network.name]
        except Exception as error:
            self.fail([each.subject for each in this.misses], error)
            return
        if cached.fingerprint() is None:
            events.note(f"The cache cannot tell whether {model} has changed, so its vectors are set aside")
            cached.set_aside()
        elif cached.contradicts(profile, None):
            events.note(f"{model} gives other vectors than the cache holds, so all of those are set aside")
            cached.set_aside()

    async def _run_pass(self, this: Pass) -> None:
        datasets, is_loaded = this.by_dataset(), False
        label = f"{','.join(this.models)}/{','.join(datasets)}"
        events.note(_announcement(this))
        try:
            async with self.backend.encoders(this.networks) as encoders:
                for each in this.misses:
                    network = this.network_of(each)
                    each.source.cached.remember(encoders.profiles[network.name], network.outputs[each.subject[0]])
                is_loaded, total = True, this.count_images()
                with events.progress(label, total, "images", fleeting=not total, waits=True) as meter:
                    for name in list(datasets):
                        await self._embed_dataset(encoders, Pass(this.networks, datasets[name]), meter)
                        del datasets[name]
                    meter.total = meter.done  # another command may have cached some meanwhile
            return
        except StorageError:
            raise
        except Exception as error:
            left = [each for misses in datasets.values() for each in misses]
            if len(this.models) > 1:
                events.note(f"{', '.join(this.models)} go on one by one: {describe_error(error)}")
            else:  # a model that could be loaded may yet embed its other datasets
                failed = 1 if is_loaded else len(left)
                self.fail([each.subject for each in left[:failed]], error)
                left = left[failed:]
        by_model = ([each for each in left if each.subject[0] == model] for model in this.models)
        await self.run(map(pass_of_one, filter(None, by_model)))

    async def _embed_dataset(self, encoders: Encoders, this: Pass, meter: Progress) -> None:
        """Embed what the models lack of one dataset. Prompts go first, as the cells that start early need them."""
        began, done_before, encoders.bytes_sent = time.monotonic(), meter.done, 0
        encoders.answered.clear()
        usable = [each for each in this.misses if await self._embed_prompts(encoders, this, each)]
        outputs = {each.subject: await asyncio.to_thread(this.outputs_of, each) for each in usable}
        with meter.working():
            rejected = await self._embed_images(encoders, usable, outputs, meter) if usable else {}
        decoded = meter.done - done_before
        for each in usable:
            lacking = lacking_of(outputs[each.subject])
            self.timings.append(
                {"model": each.subject[0], "dataset": each.subject[1], "seconds": time.monotonic() - began}
                | {"images": len(lacking), "images_read": decoded if each is usable[0] else 0}
                | {"prompts": len(each.prompts), "image_bytes_sent": encoders.bytes_sent}
                | {"requests": dict(encoders.answered)}
            )
            flaws = {key: why for key, why in rejected[this.network_of(each).name].items() if key in lacking}
            try:
                each.source.dataset.refuse_rejected(flaws, each.source.contents)
            except InputError as error:
                self.fail([each.subject], error)
            else:
                self.ready([unit for readers in each.readers for unit in readers.units])
        for each in usable:
            if each.subject not in self.failures:
                await self.pool(encoders, this.network_of(each).name, each)

    async def _embed_prompts(self, encoders: Encoders, this: Pass, misses: CacheMisses) -> bool:
        """Embed a subject's prompts, and return whether the model could embed them all."""
        store = misses.source.cached.text_store()
        cached = set() if misses.forced else await asyncio.to_thread(store.present, misses.prompts)
        prompts = {key: prompt for key, prompt in misses.prompts.items() if key not in cached}
        with events.progress("/".join(misses.subject), len(prompts), "prompts", fleeting=True) as meter:
            rejected = await embed_prompts(encoders, this.network_of(misses).name, prompts, store, meter)
        if flaws := {repr(prompts[key]): why for key, why in rejected.items()}:
            self.fail(
                [misses.subject], WeightsError(f"it cannot embed {counted(len(flaws), 'prompt')}:{listed(flaws)}")
            )
        return not flaws

    async def _embed_images(
        self, encoders: Encoders, misses: Sequence[CacheMisses], own: Mapping[Subject, list[Output]], meter: Progress
    ) -> Mapping[str, Rejected]:
        """Embed one dataset's images for each subject's `own` outputs, in an order that lets cells start early."""
        source, outputs, groups = misses[0].source, list(chain(*own.values())), []
        for each in misses:
            is_lacking = np.fromiter(map(lacking_of(own[each.subject]).__contains__, source.contents), bool)
            groups += [Readers(readers.units, readers.mask & is_lacking) for readers in each.readers]
        rejected: dict[str, Rejected] = {output.network: {} for output in outputs}
        order, stages = embedding_stages(groups, source.contents)
        images, start = Images(source.dataset.name, source.dataset.locate, source.rendering), 0
        for count, units in stages:
            end = count + -count % encoders.request_size  # a request that is not full might round differently
            keys = {row: source.contents[row] for row in order[start:end]}
            start = end
            flawed = await embed_images(encoders, images, keys, outputs, meter)
            rejected = {network: rejected[network] | flawed[network] for network in rejected}
            if not any(rejected.values()):
                self.ready(units)
        return rejected


def _announcement(this: Pass) -> str:
    """Return the line that says what a pass is about to do."""
    if all(each.pooled and not each.images and not each.prompts for each in this.misses):
        return f"Loading {', '.join(this.models)} to score the patches of {', '.join(this.by_dataset())}"
    work = [counted(this.count_images(), "image"), counted(sum(len(each.prompts) for each in this.misses), "prompt")]
    unused = sum(
        int(np.sum(~np.any([readers.mask for each in misses for readers in each.readers], axis=0)))
        for misses in this.by_dataset().values()
        if any(each.images for each in misses)
    )
    line = f"Loading {', '.join(this.models)} to embed {' and '.join(work)} of {', '.join(this.by_dataset())}"
    return f"{line}. Skipping {counted(unused, 'unused image')}" if unused else line
