import hashlib
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
import transformers
from PIL import Image
from torch.nn.functional import normalize

from tasks import matrices
from tasks.encoders import kinds
from tasks.errors import WeightsError
from tasks.model.patch_scoring import pooled_scores
from tests.support.checkpoints import embedder_of, identify, spec_of, write_open_clip, write_projection
from tests.support.dense import literal_pooled_scores

PROMPTS = ["a photo of a ripe tomato", "a photo of a dried pepper", "a photo of something old"]


@torch.inference_mode()
def literal_texts(folder, projection):
    model, name = open_clip.create_model(f"local-dir:{folder}").eval(), f"local-dir:{folder}"
    first, first_bias, second, second_bias = (
        torch.load(projection, weights_only=True, map_location="cpu")[f"{layer}.{part}"]
        for layer in ("linear_layer", "hidden_layers.0")
        for part in ("weight", "bias")
    )
    return (
        model.encode_text(open_clip.get_tokenizer(name)(PROMPTS)) @ first.T + first_bias
    ).tanh() @ second.T + second_bias


@pytest.mark.parametrize("elements", [50, 400, 10**6])
@pytest.mark.parametrize("seed", range(3))
def test_blocked_scores_are_the_literal_ones(monkeypatch, elements, seed):
    monkeypatch.setitem(matrices._ELEMENTS, "cpu", elements)
    torch.manual_seed(seed)
    patches, queries = (torch.randn(7, 9, 12) + seed) * torch.rand(7, 9, 1) * 30, torch.randn(23, 12)
    np.testing.assert_allclose(
        pooled_scores(patches, normalize(queries)), literal_pooled_scores(patches, queries), atol=1e-5
    )


@pytest.mark.parametrize("second", ["hidden_layers.0", "linear_layer2"])
def test_texts_are_projected(tmp_path, tiny_talk2dino, second):
    embedder = embedder_of(tmp_path, **tiny_talk2dino | {"projection": write_projection(tmp_path / "p", second=second)})
    expected = literal_texts(tiny_talk2dino["text_name"], tiny_talk2dino["projection"])
    np.testing.assert_allclose(embedder.texts(PROMPTS).vectors, expected, atol=1e-4)


def test_the_projection_of_another_backbone_is_refused(tmp_path, tiny_talk2dino):
    with pytest.raises(WeightsError, match="not a Talk2DINO projection from 16 to 24 dimensions"):
        embedder_of(tmp_path, **tiny_talk2dino | {"projection": write_projection(tmp_path / "p", width=48)})


def test_the_published_projection_is_downloaded_once_and_verified(tmp_path, tiny_talk2dino, server, monkeypatch):
    content = Path(tiny_talk2dino["projection"]).read_bytes()
    blob = hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()
    monkeypatch.setattr(kinds, "SOURCE", server.url)
    monkeypatch.setitem(kinds.PROJECTIONS, Path(tiny_talk2dino["name"]).name, ("tiny.pth", blob))
    spec = spec_of(tmp_path, **tiny_talk2dino | {"projection": None})
    with pytest.raises(WeightsError, match=f"{server.url}/tiny.pth.*404.*`projection` to"):
        identify(tmp_path, spec)
    server.files["/tiny.pth"] = content[:-1] + b"!"
    with pytest.raises(WeightsError, match="not the published one"):
        identify(tmp_path, spec)
    server.files["/tiny.pth"] = content
    expected = identify(tmp_path, spec_of(tmp_path, **tiny_talk2dino)).identity
    assert identify(tmp_path, spec).identity == identify(tmp_path, spec).identity == expected
    assert len(server.requests) == 3


@pytest.mark.download
@torch.inference_mode()
@pytest.mark.slow
def test_the_real_backbone_and_projection(reference, tmp_path):
    name, projection = "facebook/dinov2-with-registers-base", reference / "checkpoints/talk2dino_vitb_projection.pth"
    assert kinds._flaw(kinds.PROJECTIONS[Path(name).name][1], projection) is None
    clip = write_open_clip(tmp_path / "clip", embed_dim=512, quick_gelu=True)
    embedder = embedder_of(tmp_path, encoder="talk2dino", name=name, projection=projection, text_name=clip)
    paths = sorted((reference / "data" / "vegnet").rglob("*.jpg"))[::400]
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(list(map(Image.open, paths)), return_tensors="pt")
    patches, texts = transformers.AutoModel.from_pretrained(name)(**inputs)[0][:, 5:], literal_texts(clip, projection)
    assert patches.shape == (3, 256, 768)

    files = [path.read_bytes() for path in paths]
    np.testing.assert_allclose(embedder.files(files).vectors, patches.mean(dim=1), atol=1e-4)
    found = embedder.patches(embedder.decode(files, embedder.rendering), "float32")
    scores = pooled_scores(found, normalize(torch.tensor(embedder.texts(PROMPTS).vectors)))
    np.testing.assert_allclose(scores, literal_pooled_scores(patches, texts), atol=1e-5)
