"""The baseline for scoring: the images-by-pairs matrix, copied and searched once for every bias."""

import time

import torch

from benchmarks.synthetic import Size

_BIASES = 23  # none, an infinite one, and the 21 of the calibration
_SCORES = 40_000_000  # that are timed


def dense_seconds(size: Size, width: int) -> float:
    """The time for one method. The work is linear in the images, so some of them are timed and scaled up."""
    images = min(_SCORES // (pairs := size.attrs * size.objs), size.images[2])
    queries, keys = torch.randn(images, width), torch.randn(pairs, width)
    is_unseen = torch.ones(pairs, dtype=torch.bool)
    is_unseen[torch.randperm(pairs)[: size.seen]] = False
    began = time.perf_counter()
    matrix = queries @ keys.T
    for step in range(_BIASES):
        shifted = matrix.clone()
        shifted[:, is_unseen] += step / _BIASES
        shifted.argmax(dim=1)
    return (time.perf_counter() - began) * size.images[2] / images
