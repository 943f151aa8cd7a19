"""Running a causal text transformer once for each distinct prefix of the prompts, with no padding.

A token's state depends only on the tokens before it. The prompts therefore form a prefix tree, and each node of the
tree is computed once. Sorted prompts are cut into small trees, so that attention is one masked matrix product for each.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

Tokens = tuple[int, ...]

_TREE_NODES = 160  # larger trees repeat fewer prefixes, and their attention costs more
_CPU_TREES, _GPU_TREES = 6, 200  # in a batch. On a CPU, a layer's activations should stay in the processor's cache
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
        sequences = self.tokenize(prompts)
        rows = {tokens: row for row, tokens in enumerate(sorted(set(sequences)))}
        trees, step = list(_trees(list(rows))), _CPU_TREES if self.token_vectors.device.type == "cpu" else _GPU_TREES
        features = torch.cat([self._features(trees[start : start + step]) for start in range(0, len(trees), step)])
        return features[[rows[tokens] for tokens in sequences]]

    def reproduces(self, encode_plainly: Callable[[Sequence[str]], Tensor]) -> bool:
        """Return whether this tower gives the same features as the library's `encode_plainly` on test prompts.

        A mismatch means that the model does not have the architecture that this class assumes.
        """
        with torch.inference_mode():
            found, wanted = self(_PROBES), encode_plainly(_PROBES)
        return found.shape == wanted.shape and bool((found - wanted).norm() <= _TOLERANCE * wanted.norm())

    def _features(self, trees: Sequence["_Tree"]) -> Tensor:
        """Return the features of the trees' sequences."""
        device = self.token_vectors.device
        nodes = pad_sequence([torch.tensor(tree.nodes) for tree in trees], batch_first=True).to(device)
        (tokens, depths, stops), size = nodes.unbind(dim=2), nodes.shape[1]
        ends = torch.tensor([row * size + end for row, tree in enumerate(trees) for end in tree.ends], device=device)
        keys = torch.arange(size, device=device)
        queries = keys[:, None]
        is_ancestor = (keys <= queries) & (queries < stops[:, None])
        mask = (is_ancestor | (keys == queries))[:, None]  # a node of padding attends to itself
        states = (self.token_vectors[tokens] + self.position_vectors[depths]).flatten(0, 1)
        for layer in self.layers:
            parts = (part.reshape(len(trees), size, layer.heads, -1).transpose(1, 2) for part in layer.project(states))
            query, key, value = parts
            attended = scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).reshape(states.shape)
            if layer is self.layers[-1]:  # only the prompts' last tokens are needed from here on
                states, attended = states[ends], attended[ends]
            states = layer.finish(states, attended)
        return self.read(states)


class _Tree(NamedTuple):
    """A prefix tree.

    Attributes:
        nodes: In depth-first order, each node's token, its depth, and the index just past its last descendant.
        ends: The index of the last node of each sequence.
    """

    nodes: list[list[int]]
    ends: list[int]


def _trees(sequences: Sequence[Tokens]) -> Iterator[_Tree]:
    """Cut distinct, sorted sequences into trees of about `_TREE_NODES` nodes."""
    tree, path = _Tree([], []), list[list[int]]()
    for sequence in sequences:
        if len(tree.nodes) >= _TREE_NODES:
            yield tree
            tree, path = _Tree([], []), []
        shared = next((depth for token, depth, _ in path if token != sequence[depth]), len(path))
        path[shared:] = [[sequence[depth], depth, 0] for depth in range(shared, len(sequence))]
        tree.nodes.extend(path[shared:])
        tree.ends.append(len(tree.nodes) - 1)
        for node in path:
            node[2] = len(tree.nodes)
    yield tree
