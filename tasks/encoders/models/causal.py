"""Running a causal text transformer once for each distinct prefix of the prompts, with no padding.

A token's state depends only on the tokens before it. The prompts therefore form a prefix tree, and each node of the
tree is computed once. Sorting the prompts puts the nodes in depth-first order. The nodes are then cut into runs of
`_RUN` consecutive nodes. A run attends only to itself and to the ancestors of its first node, so attention is one small
masked matrix product for each run.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

Tokens = tuple[int, ...]

_RUN = 32
_MOST_NODES = {"cpu": 1024}  # so that a layer's activations stay in the processor's cache
_MOST_ACCELERATOR_NODES = 32_768
_PROBES = ("a photo of a sliced banana", "a photo of a ripe banana.", "A photo", "a photo of a dog's 2 t_shirts")
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Layer:
    """One transformer block, split into the steps before and after its attention.

    Attributes:
        heads: The number of attention heads.
        project: Maps `(n, d)` states to their queries, keys and values.
        finish: Maps the states and the attention's output to the next layer's states.
    """

    heads: int
    project: Callable[[Tensor], Sequence[Tensor]]
    finish: Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class CausalTower:
    """A causal text tower whose features come from each prompt's last token.

    Attributes:
        tokenize: Returns each prompt's tokens, ending with the token whose state gives the features.
        token_vectors: The `(vocabulary, d)` token embeddings.
        position_vectors: The `(context, d)` position embeddings.
        layers: The transformer blocks.
        read: Maps the `(n, d)` final states of the last tokens to features.
    """

    tokenize: Callable[[Sequence[str]], list[Tokens]]
    token_vectors: Tensor
    position_vectors: Tensor
    layers: Sequence[Layer]
    read: Callable[[Tensor], Tensor]

    def __call__(self, prompts: Sequence[str]) -> Tensor:
        """Return the `(n, d)` features of the prompts."""
        device, sequences = self.token_vectors.device, self.tokenize(prompts)
        rows = {tokens: row for row, tokens in enumerate(sorted(set(sequences)))}
        trees = _trees(list(rows), _MOST_NODES.get(device.type, _MOST_ACCELERATOR_NODES))
        return torch.cat([self._features(tree) for tree in trees])[[rows[tokens] for tokens in sequences]]

    def reproduces(self, encode_plainly: Callable[[Sequence[str]], Tensor]) -> bool:
        """Return whether this tower gives the same features as the library's `encode_plainly` on test prompts.

        A mismatch means that the model does not have the architecture that this class assumes.
        """
        with torch.inference_mode():
            found, wanted = self(_PROBES), encode_plainly(_PROBES)
        return found.shape == wanted.shape and bool((found - wanted).norm() <= _TOLERANCE * wanted.norm())

    def _features(self, tree: "_Tree") -> Tensor:
        device = self.token_vectors.device
        tokens, depths, ends = (torch.tensor(part, device=device) for part in (tree.tokens, tree.depths, tree.ends))
        runs = _Runs.of(tree, device)
        states = self.token_vectors[tokens] + self.position_vectors[depths]
        for layer in self.layers:
            attended = runs.attend(layer.heads, *layer.project(states))
            if layer is self.layers[-1]:  # only the prompts' last tokens are needed from here on
                states, attended = states[ends], attended[ends]
            states = layer.finish(states, attended)
        return self.read(states)


class _Tree:
    """The prefix tree of some sorted token sequences, with its nodes in depth-first order."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.depths: list[int] = []
        self.ends: list[int] = []  # the last node of each sequence
        self.stops: list[int] = []  # for each node, the index just past its last descendant
        self.ancestors: list[list[int]] = []  # for each run, the ancestors of its first node
        self._path: list[int] = []

    def add(self, sequence: Tokens) -> None:
        shared, most = 0, min(len(sequence), len(self._path))
        while shared < most and self.tokens[self._path[shared]] == sequence[shared]:
            shared += 1
        del self._path[shared:]
        for depth in range(shared, len(sequence)):
            if len(self.tokens) % _RUN == 0:
                self.ancestors.append(self._path.copy())
            self._path.append(len(self.tokens))
            self.tokens.append(sequence[depth])
            self.depths.append(depth)
            self.stops.append(0)
        for node in self._path:
            self.stops[node] = len(self.tokens)
        self.ends.append(self._path[-1])


def _trees(sequences: Sequence[Tokens], most_nodes: int) -> Iterator[_Tree]:
    tree = _Tree()
    for sequence in sequences:
        if len(tree.tokens) >= most_nodes:
            yield tree
            tree = _Tree()
        tree.add(sequence)
    yield tree


@dataclass(frozen=True)
class _Runs:
    """The attention pattern of a prefix tree whose nodes are cut into runs.

    Attributes:
        keys: `(runs, keys)` the nodes that each run may attend to.
        mask: `(runs, 1, _RUN, keys)` which of those nodes each node of the run attends to.
    """

    keys: Tensor
    mask: Tensor

    @classmethod
    def of(cls, tree: _Tree, device: torch.device) -> Self:
        count, depth = len(tree.tokens), max(map(len, tree.ancestors))
        above = [[-1] * (depth - len(nodes)) + nodes for nodes in tree.ancestors]
        slots = torch.arange(len(above) * _RUN, device=device).view(-1, _RUN)
        keys = torch.cat([torch.tensor(above, dtype=torch.long, device=device), slots], dim=1)
        real, keys = (keys >= 0) & (keys < count), keys.clamp(0, count - 1)
        # The last run is padded with copies of the last node, so that every query has at least one key.
        queries, stops = slots.clamp_max(count - 1)[:, :, None], torch.tensor(tree.stops, device=device)
        return cls(keys, (real[:, None] & (keys[:, None] <= queries) & (queries < stops[keys][:, None]))[:, None])

    def attend(self, heads: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        count, width = queries.shape

        def by_head(states: Tensor) -> Tensor:
            return states.reshape(len(self.keys), -1, heads, width // heads).transpose(1, 2)

        keys, values = (by_head(part.index_select(0, self.keys.flatten())) for part in (keys, values))
        attended = scaled_dot_product_attention(
            by_head(pad(queries, (0, 0, 0, -count % _RUN))), keys, values, self.mask
        )
        return attended.transpose(1, 2).reshape(-1, width)[:count]
