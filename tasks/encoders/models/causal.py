"""Running a causal text transformer once for each distinct prefix of the prompts, with no padding.

A token's state depends only on the tokens before it. The prompts therefore form a prefix tree, and each node of the
tree is computed once. Sorted prompts are cut into small trees, so that attention is one masked matrix product for each.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Tokens = tuple[int, ...]
# In depth-first order, each node's token, its depth, the index past its last descendant, and 1 if it ends a prompt.
Tree = list[list[int]]

_TREE_NODES = 160  # larger trees repeat fewer prefixes, and their attention costs more
_CPU_TREES, _GPU_TREES = 6, 200  # in a batch. On a CPU, a layer's activations should stay in the processor's cache
_PROBES = ("a photo of a sliced banana", "a photo of a ripe banana.", "A photo", "a photo of a dog's 2 t_shirts")
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class CausalTower:
    """A causal text tower whose features come from each prompt's last token.

    Attributes:
        tokenize: Returns each prompt's tokens, ending with the token whose state gives the features.
        token_vectors: The `(vocabulary, d)` token embeddings.
        position_vectors: The `(context, d)` position embeddings.
        blocks: The library's transformer blocks, each of which takes states and an attention mask.
        mask_keyword: The name of their argument for that mask.
        read: Maps the `(n, d)` final states of the last tokens to features.
    """

    tokenize: Callable[[Sequence[str]], list[Tokens]]
    token_vectors: Tensor
    position_vectors: Tensor
    blocks: Sequence[Callable[..., Tensor]]
    read: Callable[[Tensor], Tensor]
    mask_keyword: str = "attn_mask"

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

    def _features(self, trees: Sequence[Tree]) -> Tensor:
        """Return the features of the trees' sequences."""
        device = self.token_vectors.device
        nodes = pad_sequence([torch.tensor(tree) for tree in trees], batch_first=True).to(device)
        tokens, depths, stops, ends = nodes.unbind(dim=2)
        keys = torch.arange(nodes.shape[1], device=device)
        queries = keys[:, None]
        is_ancestor = (keys <= queries) & (queries < stops[:, None])
        sees = (is_ancestor | (keys == queries))[:, None]  # a node of padding attends to itself
        mask = torch.where(sees, 0.0, -torch.inf)
        states = self.token_vectors[tokens] + self.position_vectors[depths]
        for block in self.blocks:
            states = block(states, **{self.mask_keyword: mask})
        return self.read(states[ends == 1])


def clip_tokens(tokenizer: Any, prompts: Sequence[str]) -> list[Tokens]:
    """Return the tokens that open_clip's `SimpleTokenizer` gives each prompt, without the padding."""
    start, end, room = tokenizer.sot_token_id, tokenizer.eot_token_id, tokenizer.context_length - 2
    sequences = ((start, *tokenizer.encode(prompt)[:room], end) for prompt in prompts)
    # CLIP takes its features from the token with the highest id.
    return [tokens[: tokens.index(max(tokens)) + 1] for tokens in sequences]


def _trees(sequences: Sequence[Tokens]) -> Iterator[Tree]:
    """Cut distinct, sorted sequences into trees of about `_TREE_NODES` nodes."""
    tree, path = Tree(), Tree()
    for sequence in sequences:
        if len(tree) >= _TREE_NODES:
            yield tree
            tree, path = [], []
        shared = next((depth for token, depth, *_ in path if token != sequence[depth]), len(path))
        path[shared:] = [[sequence[at], at, 0, int(at + 1 == len(sequence))] for at in range(shared, len(sequence))]
        tree += path[shared:]
        for node in path:
            node[2] = len(tree)
    yield tree
