"""Prompts' embeddings in the form that images are compared with."""

import warnings
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tasks.blocks import row_blocks
from tasks.embeddings import TextTable
from tasks.geometry.base import Geometry
from tasks.matrices import multiply


@dataclass(frozen=True)
class PromptKeys:
    """The embeddings of one kind of prompt. They stay on the CPU, in float32, until some of them are asked for.

    Attributes:
        geometry: The model's own geometry.
        numbers: `(m,)` the pair or concept that each row describes, in ascending order.
        vectors: `(m, d)` the embeddings, as the model gave them.
    """

    geometry: Geometry
    numbers: Tensor
    vectors: Tensor

    @classmethod
    def of(cls, geometry: Geometry, table: TextTable) -> Self:
        """Wrap a table without copying it."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # it is only read
            return cls(geometry, torch.from_numpy(table.numbers), torch.from_numpy(table.vectors))

    def __call__(self, numbers: Tensor) -> Tensor:
        """Return the float64 keys of some pairs or concepts, on the device of their `numbers`."""
        vectors = self.vectors[torch.searchsorted(self.numbers, numbers.cpu())].to(numbers.device, torch.float64)
        return self.geometry.as_key(self.geometry.from_stored(vectors))

    def covariance(self, numbers: Tensor) -> Tensor:
        """Return the covariance of some keys, which are never all held at once."""
        first = self(numbers[:1])[0]  # measuring from one key keeps a small spread from being lost to rounding
        sums, products = torch.zeros_like(first), first.new_zeros(len(first), len(first))
        for rows in row_blocks(len(numbers), len(first), numbers.device):
            offsets = self(numbers[rows]) - first
            sums += offsets.sum(dim=0)
            products += multiply(offsets.T, offsets)
        return products / len(numbers) - torch.outer(sums, sums) / len(numbers) ** 2
