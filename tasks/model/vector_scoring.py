"""Fitting methods and scoring images from their embeddings. Every cell that needs no patches is computed this way."""

import math
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import groupby
from pkgutil import resolve_name

import numpy as np
import torch

from tasks.datasets.labels import Split
from tasks.embeddings import Embeddings, Texts
from tasks.errors import NumericalError
from tasks.fitting.points import CellPoints
from tasks.fitting.primitives import feasibility
from tasks.fitting.training_set import TrainingSet
from tasks.matrices import true_float32
from tasks.methods.base import Method
from tasks.metrics import Result
from tasks.metrics.bootstrap import Flags, Floats
from tasks.metrics.observations import Observation
from tasks.model.estimator import Candidate, Estimator, Fit, draw_folds
from tasks.scoring.scorer import guess_objects
from tasks.study.settings import Evaluation, Settings


class VectorScoring:
    """Implements `tasks.model.estimator.Scoring` on a device of this process. `data` is what methods are fitted on.

    In place of the embeddings and a device, it may be given the points that another cell has made from them.
    """

    def __init__(self, settings: Settings, images: Embeddings | CellPoints, texts: Texts, device: str = "cpu") -> None:
        points = images if isinstance(images, CellPoints) else CellPoints(settings, images, torch.device(device))
        self._settings, self.labels, self.data = settings, points.labels, TrainingSet(settings, points, texts)
        self._folds: dict[bool, list[VectorScoring]] = {}
        self._fitted: dict[Hashable, Method] = {}
        self._seconds = defaultdict[str | None, float](float)

    def seconds(self, method: str | None) -> float:
        """Return the time spent on a method, on the folds too. What several methods share counts for the first."""
        return self._seconds[method] + sum(fold.seconds(method) for folds in self._folds.values() for fold in folds)

    def folds(self, *, with_pairs: bool) -> Sequence["VectorScoring"]:
        if with_pairs not in self._folds:
            points = map(self.data.cell_points.relabelled, draw_folds(self.labels, with_pairs=with_pairs))
            self._folds[with_pairs] = [VectorScoring(self._settings, fold, self.data.texts) for fold in points]
        return self._folds[with_pairs]

    def fit(self, evaluation: Evaluation, hyperparameters: Candidate) -> Method:
        entry, key = evaluation.method_entry, (evaluation.method, evaluation.own_method, *hyperparameters.items())
        if key not in self._fitted:  # both worlds and all tasks share a fit
            arguments = {name: self._settings[name] for name in entry.reads} | dict(hyperparameters)
            with self._timing(evaluation):
                self._fitted[key] = resolve_name(entry.code).fit(self.data, **entry.arguments, **arguments)
        return self._fitted[key]

    def fallback_settings(self, evaluation: Evaluation) -> Candidate:
        return resolve_name(evaluation.method_entry.code).fallback_settings(self.data)

    def scorable_pairs(self, evaluation: Evaluation) -> Flags:
        if evaluation.method_entry.prompts or evaluation.extra_prompts:
            return np.ones(self.labels.shape, dtype=bool)
        return self.data.scorable.cpu().numpy()

    def feasibility(self) -> Floats:
        return feasibility(self.data.primitives, self.data.tensor(self.labels.mask("train"))).cpu().numpy()

    def observe(self, split: Split, fits: Sequence[Fit]) -> list[Observation]:
        if split == "val" and _are_trials(fits):
            trials, evaluation = [fit.method for fit in fits], fits[0].evaluation
            arrays = self.labels.pairs_of(split), self.labels.mask("train"), fits[0].candidates(split)
            with self._timing(evaluation):
                points = self.points(split, evaluation)
                return trials[0].summarise_trials(trials, points, *map(self.data.tensor, arrays), k=evaluation.k)
        observations: list[Observation] = []
        for _, (first, *others) in groupby(fits, key=lambda fit: (id(fit.method), fit.evaluation.task)):
            with self._timing(first.evaluation):
                observations += self._observe_method(split, [first, *others])
        return observations

    def points(self, split: Split, evaluation: Evaluation) -> torch.Tensor:
        """Return a split's images as an evaluation's method takes them."""
        if evaluation.method_entry.mixes_in_text:
            return torch.cat([self.data.points(split), self.data.queries(split)], dim=1)
        return self.data.points(split)

    @contextmanager
    def _timing(self, evaluation: Evaluation) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds[evaluation.method] += time.perf_counter() - began

    def _observe_method(self, split: Split, fits: Sequence[Fit]) -> list[Observation]:
        """Observe fits that have the same method and task. The method's scores are computed once for all of them."""
        tensor, evaluation, method = self.data.tensor, fits[0].evaluation, fits[0].method
        points, true_pairs = self.points(split, evaluation), tensor(self.labels.pairs_of(split))
        masks = (tensor(fit.candidates(split)) for fit in fits)
        if not evaluation.task_entry.predicts_pairs:
            scores = method.object_scores(points)
            return [guess_objects(scores.masked_fill(~mask.any(dim=0), -torch.inf), true_pairs) for mask in masks]
        # Only the paper's calibration of its own methods needs the softmax, and no choice is made by that calibration.
        softmax = split == "test" and evaluation.method_entry.in_paper
        summarise = partial(method.scorer(points).summarise, true_pairs, tensor(self.labels.mask("train")))
        return [summarise(mask, k=fit.evaluation.k, softmax=softmax) for fit, mask in zip(fits, masks, strict=True)]


def _are_trials(fits: Sequence[Fit]) -> bool:
    """Return whether several fits that predict pairs differ only in the hyperparameters that their method was given."""
    evaluation, candidates = fits[0].evaluation, fits[0].candidates("val")
    alike = (fit.evaluation == evaluation and np.array_equal(fit.candidates("val"), candidates) for fit in fits)
    return len(fits) > 1 and evaluation.task_entry.predicts_pairs and all(alike)


@torch.inference_mode()
@true_float32()
def evaluate_cell(
    settings: Settings,
    evaluations: Sequence[Evaluation],
    images: Embeddings | CellPoints,
    texts: Texts,
    *,
    split: Split = "test",
    device: str = "cpu",
) -> list[Result]:
    """Fit a cell once, and return each evaluation's result on a split.

    The `images` are embeddings, or the points that cells with the same `Settings.of_points` share.

    Raises:
        NumericalError: If no reliable result can be computed from the data.
    """
    scoring = VectorScoring(settings, images, texts, device)
    predicting = [evaluation for evaluation in evaluations if evaluation.task_entry.predicts]
    found = dict(zip(predicting, Estimator(settings, scoring).evaluate(predicting, split), strict=True))
    # A task that predicts nothing describes the training images, whatever the split.
    results = [found.get(each) or resolve_name(each.task_entry.code)(scoring.data, each) for each in evaluations]
    for name, value in (metric for result in results for metric in result.metrics.items()):
        if value is not None and not math.isfinite(value):
            raise NumericalError(f"{name} is not finite; check the embeddings' scale and the curvature")
    seconds = (scoring.seconds(evaluation.method) for evaluation in evaluations)
    return [replace(result, seconds=taken) for result, taken in zip(results, seconds, strict=True)]


def evaluate_trial(
    settings: Settings,
    evaluations: Sequence[Evaluation],
    images: Embeddings | CellPoints,
    texts: Texts,
    *,
    device: str = "cpu",
) -> list[Result]:
    """Score one trial of a tuned cell on the validation split. After a `NumericalError`, the results are empty."""
    try:
        return evaluate_cell(settings, evaluations, images, texts, split="val", device=device)
    except NumericalError:
        return [Result({}) for _ in evaluations]
