"""Starts or joins Ray when a command first needs it, and releases it when the command ends."""

import shlex
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from orchestrator import events
from orchestrator.cache.store import Cache, cache_folder
from orchestrator.execution.backend import Backend, Notices
from orchestrator.execution.embedding import Embedding
from orchestrator.execution.local import MOST_IMAGES, Work, is_small, local_backend
from orchestrator.execution.passes import Pass, pass_of_one, plan_passes
from orchestrator.execution.startup import embedded_ray, joined_ray
from orchestrator.ray_options import RayOptions
from orchestrator.request import Request
from orchestrator.sources.encoded import CacheMisses, EncodedSource
from orchestrator.sources.preflight import Preflight
from orchestrator.sweepfile.schema import Sweep
from orchestrator.termination import has_lost_terminal, run_cancellable
from tasks.atomic import require_writable
from tasks.encoders.base import EncoderSpec

if TYPE_CHECKING:
    from orchestrator.execution.ray_backend import RayBackend


class Session:
    """A context in which `start` starts or joins Ray. Leaving the context stops Ray or disconnects from it."""

    def __init__(self, options: RayOptions) -> None:
        self.options, self._stack = options, ExitStack()
        self._started, self.notices = False, Notices()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: Any) -> None:
        if error is not None:
            self._stack.__exit__(kind, error, trace)  # if Ray has died, this raises that failure instead of `error`
            return
        with self._stack:
            if self.options.keep_alive and self.options.address is None:
                self.start()
                with suppress(KeyboardInterrupt):
                    events.note("The dashboard stays open. Press Ctrl-C to close it")
                    while not has_lost_terminal():
                        time.sleep(1)

    def start(self) -> None:
        """Start or join Ray, unless that is already done, and tell the user where its dashboard is."""
        if not self._started:
            address, self._started = self.options.address, True
            if dashboard := self._stack.enter_context(joined_ray(address) if address else embedded_ray()):
                events.note(dashboard_line(dashboard))

    def prepare(self, sweep: Sweep, request: Request) -> Preflight:
        """Take the first steps of a command that computes: plan, inspect the files, refuse bad input, and fix the keys.

        A model is loaded for this only if nothing else can vouch for its cached vectors, or under `--force`.
        """
        require_writable(folder := cache_folder(request.cache), "--cache")
        force, on_gpu = request.force, self.options.expects_gpus()
        preflight = Preflight(
            sweep, request.only, Cache(folder), on_gpu=on_gpu, force=force, thorough=True, meanwhile=self._start_early
        )
        preflight.require_runnable()
        suspects: dict[str, list[CacheMisses]] = {}
        for subject, units in preflight.units.items():
            source = preflight.sources.get(subject)
            if isinstance(source, EncodedSource) and source.cached.profile() and (force or source.cached.is_in_doubt()):
                suspects.setdefault(subject[0], []).append(source.misses(units, force=force))
        if passes := list(map(pass_of_one, suspects.values())):
            with self.backend({}, passes) as backend:
                embedding = Embedding(backend)
                run_cancellable(embedding.set_aside_changed(passes))
            preflight.drop(embedding.failures)
            preflight.fix_keys()
        return preflight

    def plan_passes(self, work: Work, *, force: bool, all_images: bool = False) -> list[Pass]:
        """Return the passes that embed what the work units need and the cache lacks. See `EncodedSource.misses`."""
        encoded = ((source, units) for source, units in work.items() if isinstance(source, EncodedSource))
        misses = (source.misses(units, force=force, all_images=all_images) for source, units in encoded)
        return plan_passes(filter(None, misses), on_gpu=self.options.expects_gpus())

    @contextmanager
    def backend(self, work: Work, passes: Sequence[Pass]) -> Iterator[Backend]:
        """Yield this process if the cells and passes are small, and otherwise Ray."""
        if is_small(work, passes, self.options):
            if work:
                events.note("This is too little work to repay starting Ray, so it runs in this process")
            with local_backend(work, self.notices, use_gpu=not self.options.cpu) as backend:
                yield backend
        else:
            if not passes:
                self._ray.actors.kill_unused()
            yield self._ray

    @cached_property
    def _ray(self) -> "RayBackend":
        self.start()
        from orchestrator.execution.ray_backend import RayBackend

        backend = RayBackend(self.options, self.notices)
        self._stack.callback(backend.actors.kill_unused)
        return backend

    def _start_early(self, spec: EncoderSpec, images: int) -> None:
        """Start Ray and an actor while many new images are hashed. On a cluster, that might start a machine in vain."""
        if images > MOST_IMAGES and self.options.address is None:
            self._ray.actors.start_early(spec.module)


def dashboard_line(url: str) -> str:
    """Return a line with the dashboard's URL, and the command that gets its token with this installation's `ray`."""
    beside = Path(sys.executable).with_name("ray")
    command = shlex.quote(str(beside)) if beside.exists() and shutil.which("ray") != str(beside) else "ray"
    return f"Dashboard: {url}  (for its token: {command} get-auth-token)"
