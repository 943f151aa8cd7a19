"""Running trials under Ray Tune. This code runs in a worker of its own, as two Tuners cannot share a process."""

import json
import os
import queue
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import ray

from orchestrator.execution.computing import Assignment, Computed
from orchestrator.execution.workers import Limits, run_cells
from tasks.datasets.labels import PromptKind
from tasks.metrics import Result

Ended = tuple[int, Computed]  # a trial's index and its outcome

_RESTARTS = 2
# Tune pickles its callbacks, so they cannot hold this queue themselves.
_ended: queue.SimpleQueue[Ended | None] = queue.SimpleQueue()


@dataclass(frozen=True)
class Trial:
    """One fit, to be scored on the validation split. Its vectors are references into the object store."""

    name: str
    work: Assignment
    embeddings: Any
    texts: Mapping[PromptKind, Any]


def run_trials(trials: Sequence[Trial], limits: Limits, needs: Mapping[str, float], at_once: int) -> Iterator[Ended]:
    """Yield each trial's outcome as it ends. At most `at_once` trials run, each with the Ray resources `needs`.

    Raises:
        RuntimeError: If a trial fails for a reason that is not numerical. It is raised after the other trials end.
    """
    os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"
    from ray import tune

    class Relay(tune.Callback):
        def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: Any, **info: Any) -> None:
            _relay(trial.config["place"], result["outcome"])

    trainable = tune.with_parameters(_run_trial, trials=trials, limits=limits)
    with tempfile.TemporaryDirectory(prefix="orch-tune-") as folder, ThreadPoolExecutor(1) as thread:
        tuner = tune.Tuner(
            tune.with_resources(trainable, tune.PlacementGroupFactory([dict(needs)])),
            param_space={"place": tune.grid_search(list(range(len(trials))))},
            tune_config=tune.TuneConfig(
                reuse_actors=True,
                max_concurrent_trials=at_once,
                trial_name_creator=lambda trial: trials[trial.config["place"]].name,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="trials",
                storage_path=folder,
                verbose=0,
                callbacks=[Relay()],
                failure_config=tune.FailureConfig(_RESTARTS),
            ),
        )
        fitting = thread.submit(tuner.fit)
        fitting.add_done_callback(lambda _: _ended.put(None))
        while (outcome := _ended.get()) is not None:
            yield outcome
        if errors := fitting.result().errors:
            raise RuntimeError(f"a trial failed: {getattr(errors[0], 'cause', None) or errors[0]}") from errors[0]


def _relay(place: int, outcome: str) -> None:
    metrics, seconds, notice = json.loads(outcome)
    _ended.put((place, Computed(list(map(Result, metrics)), seconds, notice)))


def _run_trial(config: Mapping[str, int], trials: Sequence[Trial], limits: Limits) -> None:
    from ray import tune

    trial = trials[config["place"]]
    vectors = ray.get([trial.embeddings, *trial.texts.values()])
    ((results, seconds, notice),) = run_cells([(trial.work, list(trial.texts))], limits, *vectors)
    tune.report({"outcome": json.dumps([[result.metrics for result in results], seconds, notice])})
