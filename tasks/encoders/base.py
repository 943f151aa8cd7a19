"""What every kind of model in a sweep file provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tasks.encoders.interface import Encoder, Mode
from tasks.spec import Spec

if TYPE_CHECKING:
    from torch import device


@dataclass(frozen=True)
class Traits:
    """What planning must know of a model: its own geometry, and whether it embeds text."""

    geometry: str
    has_text: bool


@dataclass(frozen=True)
class Weights:
    """Exactly which weights a model has.

    Attributes:
        identity: Everything about the model that determines its embeddings, as JSON values; no names or paths.
        revision: The weights' commit or content hash, for the run's record.
    """

    identity: Mapping[str, Any]
    revision: str


@dataclass(frozen=True)
class Lookup:
    """How a spec may find out about its weights.

    Attributes:
        digest: A file's content hash.
        online: Whether a model hub may be asked.
    """

    digest: Callable[[Path], str]
    online: bool


class ModelSpec(Spec):
    """A model's entry in a sweep file."""

    encoder: str


class EncoderSpec(ModelSpec, ABC):
    """A model that is run, rather than read from a file of embeddings."""

    def modes(self) -> tuple[Mode, ...]:
        """Every mode that the model may run in, the most exact first."""
        return (Mode(),)

    @abstractmethod
    def identify(self, lookup: Lookup) -> Weights:
        """Find the weights, without loading them.

        Raises:
            WeightsError: If they cannot be found.
        """

    @abstractmethod
    def traits(self) -> Traits:
        """What the files on this machine say of the model, or else its name."""

    @abstractmethod
    def load(self, weights: Weights, device: device) -> Encoder:
        """Load the weights that `identify` found.

        Raises:
            WeightsError: If they cannot be had, or do not fit the model.
        """
