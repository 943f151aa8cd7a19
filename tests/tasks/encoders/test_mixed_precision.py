"""bfloat16 on a CPU."""

import pytest
import torch
from open_clip.transformer import QuickGELU
from torch import nn

from tasks.encoders.models.base import Encoder
from tests.support.checkpoints import embedder_of
from tests.support.synthetic import file_of, make_image


def error(found, exact):
    return float(((found.float() - exact).norm(dim=-1) / exact.norm(dim=-1)).max())


@torch.inference_mode()
def test_the_products_are_rounded_and_the_float32_tower_stays_as_it_was():
    torch.manual_seed(0)
    tower = nn.Sequential(nn.Sequential(nn.Linear(32, 64), QuickGELU(), nn.Linear(64, 32)))
    exact = tower(inputs := 3 * torch.randn(5, 7, 32))
    assert 0 < error(Encoder(tower, None).tower_in(torch.bfloat16)(inputs), exact) < 0.01
    assert torch.equal(tower(inputs), exact)


@pytest.mark.parametrize("kind", ["open_clip", "transformers", "meru"])
def test_each_kind_of_model_keeps_its_vectors_and_layers(tmp_path, tiny_clip, tiny_dinov2, tiny_meru, kind):
    keys = tiny_meru if kind == "meru" else {"encoder": kind, "name": tiny_clip if kind == "open_clip" else tiny_dinov2}
    embedder, files = embedder_of(tmp_path, **keys, layers=[1, 2]), [file_of(make_image(seed)) for seed in range(9)]
    exact, found = (embedder.files(files, name).parts for name in ("float32", "bfloat16"))
    assert all(0 < error(torch.tensor(found[part]), torch.tensor(exact[part])) < 0.03 for part in (None, 1, 2))
