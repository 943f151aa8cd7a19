"""bfloat16 on a CPU."""

import pytest
import torch
from open_clip.transformer import QuickGELU
from torch import nn

from tasks.encoders.models.base import Call
from tasks.encoders.models.mixed_precision import MixedPrecision
from tests.support.checkpoints import embedder_of
from tests.support.synthetic import file_of, make_image


def error(found, exact):
    return float(((found.float() - exact).norm(dim=-1) / exact.norm(dim=-1)).max())


@pytest.mark.parametrize("hidden", [64, 2560])
@torch.inference_mode()
def test_the_products_are_rounded_and_the_float32_tower_stays_as_it_was(hidden):
    torch.manual_seed(0)
    tower = nn.Sequential(nn.Sequential(nn.Linear(32, hidden), QuickGELU(), nn.Linear(hidden, 32)))
    exact = tower(inputs := 3 * torch.randn(5, 7, 32))
    assert 0 < error(MixedPrecision(tower)(inputs), exact) < 0.01
    assert torch.equal(tower(inputs), exact)


@torch.inference_mode()
def test_weights_that_a_pass_computes_and_inputs_that_it_changes_are_not_remembered():
    def forward(layer, inputs):
        first = layer(inputs)
        second = layer(inputs.mul_(2))
        return first + second + nn.functional.linear(inputs, layer.weight * inputs.std(), layer.bias)

    torch.manual_seed(0)
    mixed = MixedPrecision(tower := Call(forward, nn.Linear(32, 32)))
    for scale in (1, 5):
        inputs = scale * torch.randn(4, 32)
        assert error(mixed(inputs.clone()), tower(inputs)) < 0.01


@pytest.mark.parametrize("kind", ["open_clip", "transformers", "meru"])
def test_each_kind_of_model_keeps_its_vectors_and_layers(tmp_path, tiny_clip, tiny_dinov2, tiny_meru, kind):
    keys = tiny_meru if kind == "meru" else {"encoder": kind, "name": tiny_clip if kind == "open_clip" else tiny_dinov2}
    embedder, files = embedder_of(tmp_path, **keys, layers=[1, 2]), [file_of(make_image(seed)) for seed in range(9)]
    exact, found = (embedder.files(files, name).parts for name in ("float32", "bfloat16"))
    assert all(0 < error(torch.tensor(found[part]), torch.tensor(exact[part])) < 0.03 for part in (None, 1, 2))
