"""The last block's feed-forward network gets the class token alone, wherever nothing reads the other tokens."""

import numpy as np
import pytest
import torch
from torch import nn

from tasks.encoders.interface import Mode
from tasks.encoders.models.class_token import skip_unread_tokens
from tasks.encoders.models.layers import image_blocks
from tasks.encoders.running.embedder import Embedder
from tests.support.checkpoints import CPU, identify, spec_of, write_dual
from tests.support.synthetic import file_of, make_image

FILES = [file_of(make_image(seed)) for seed in range(5)]


@pytest.fixture
def models(tmp_path, tiny_clip, tiny_dinov2, tiny_meru, tiny_talk2dino):
    return {
        "open_clip": lambda: {"encoder": "open_clip", "name": tiny_clip},
        "dinov2": lambda: {"encoder": "transformers", "name": tiny_dinov2},
        "meru": lambda: tiny_meru,
        "talk2dino": lambda: tiny_talk2dino,
        "clip": lambda: {"encoder": "transformers", "name": write_dual(tmp_path / "model", "clip")},
        "siglip": lambda: {"encoder": "transformers", "name": write_dual(tmp_path / "model", "siglip")},
    }


@pytest.mark.parametrize(
    ("kind", "keys", "is_spared"),
    [
        *((kind, {}, True) for kind in ("open_clip", "dinov2", "meru", "clip")),
        ("open_clip", {"layers": [1]}, True),
        ("open_clip", {"layers": [2]}, False),
        ("dinov2", {"pooling": "patch_mean"}, False),
        ("dinov2", {"both_poolings": True}, False),
        ("talk2dino", {"pooling": "cls"}, False),
        ("siglip", {}, False),
    ],
)
def test_only_unread_tokens_are_left_out_and_the_vectors_stay(tmp_path, models, kind, keys, is_spared):
    keys = dict(keys)
    both_poolings, spec = keys.pop("both_poolings", False), spec_of(tmp_path, **models[kind](), **keys)
    encoder, tokens = spec.load(identify(tmp_path, spec), CPU), []
    if both_poolings:
        encoder.offer_other_pooling()
    embedder = Embedder(encoder, CPU, 1)
    whole = embedder.images(FILES, Mode())
    embedder.profile()
    image_blocks(encoder.network)[-1].mlp.register_forward_hook(lambda _, given, found: tokens.append(found.shape[1]))
    found, rough = (embedder.images(FILES, Mode(precision)) for precision in ("float32", "bfloat16"))
    assert len(tokens) == 2 and {count == 1 for count in tokens} == {is_spared}
    for part, vectors in whole.parts.items():
        np.testing.assert_allclose(found.parts[part], vectors, atol=1e-5)
        assert np.linalg.norm(rough.parts[part] - vectors) < 0.03 * np.linalg.norm(vectors)


def test_a_network_whose_first_axis_counts_tokens_is_left_as_it_is():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp = nn.Linear(4, 4)

        def forward(self, tokens):
            return tokens + self.mlp(tokens)

    network, tokens = nn.ModuleDict({"blocks": nn.Sequential(Block())}), torch.randn(5, 3, 4)
    expected = network.blocks(tokens)
    skip_unread_tokens(network, lambda: network.blocks(tokens[:, :1])[0])
    assert torch.equal(network.blocks(tokens), expected)
