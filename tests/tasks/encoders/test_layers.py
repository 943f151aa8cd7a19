"""Each kind of encoder gives its inner layers as its own library does, in the pass that gives its output."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import open_clip
import pytest
import torch
import transformers
from PIL import Image
from torch.nn.functional import layer_norm

from tasks.errors import InputError, WeightsError
from tests.support.checkpoints import embedder_of, shaken, spec_of, write_dual, write_open_clip
from tests.support.synthetic import file_of, make_image

IMAGES = [make_image(seed) for seed in range(5)]
FILES = list(map(file_of, IMAGES))
PLUGIN = """
class Plain:
    preprocess = {"resize": 4, "crop": 4}
    def __init__(self, device, gain=1, count=None):
        self.gain, self.count = gain, count
    def encode_images(self, pixels):
        return pixels.flatten(1)

class Layered(Plain):
    def encode_layers(self, pixels, layers):
        return [self.gain * pixels.flatten(1), *(pixels[:, number].flatten(1) for number in layers)][: self.count]
"""


def pooled(tokens):
    return layer_norm(tokens, tokens.shape[-1:]).mean(dim=1).detach().numpy()


def pixels_of(embedder):
    return torch.stack(list(map(embedder.encoder.transform, IMAGES)))


def assert_layers(folder, keys, tokens_of):
    """`tokens_of` gives the patch tokens of each block from pixels. The output must be as it is without layers."""
    plain, layered = embedder_of(folder, **keys), embedder_of(folder, **keys, layers=[2, 1])
    found = layered.files([b"no image", *FILES])
    np.testing.assert_allclose(found.vectors, plain.files([b"no image", *FILES]).vectors, atol=1e-5)
    assert list(found.parts) == [None, 1, 2] and list(found.rejected) == [0]
    for number, tokens in enumerate(tokens_of(layered, pixels_of(layered))[:2], 1):
        np.testing.assert_allclose(found.parts[number], pooled(tokens), atol=1e-4)
    rough = layered.files(FILES, "bfloat16")
    np.testing.assert_allclose(rough.parts[2], found.parts[2], atol=0.2)


@pytest.mark.parametrize("kind", ["transformers", "talk2dino"])
def test_dinov2_without_its_class_token_and_registers(tmp_path, tiny_dinov2, tiny_talk2dino, kind):
    def tokens_of(_, pixels):
        model = transformers.AutoModel.from_pretrained(tiny_dinov2)
        return [states[:, 3:] for states in model(pixels, output_hidden_states=True).hidden_states[1:]]

    keys = tiny_talk2dino if kind == "talk2dino" else {"encoder": kind, "name": tiny_dinov2}
    assert_layers(tmp_path, keys, tokens_of)


@pytest.mark.parametrize(("kind", "special"), [("clip", 1), ("siglip", 0)])
def test_the_image_tower_of_a_dual_encoder(tmp_path, kind, special):
    def tokens_of(_, pixels):
        tower = {"clip": transformers.CLIPVisionModel, "siglip": transformers.SiglipVisionModel}[kind]
        tower = tower.from_pretrained(tmp_path / "model")
        return [states[:, special:] for states in tower(pixels, output_hidden_states=True).hidden_states[1:]]

    assert_layers(tmp_path, {"encoder": "transformers", "name": write_dual(tmp_path / "model", kind)}, tokens_of)


def test_the_stages_of_a_convolutional_network(tmp_path):
    config = transformers.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[2, 2])
    (model := shaken(transformers.ConvNextModel(config))).save_pretrained(tmp_path / "model")
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(tmp_path / "model")
    assert_layers(
        tmp_path,
        {"encoder": "transformers", "name": "model", "pooling": "patch_mean"},
        lambda _, pixels: [maps.flatten(2).mT for maps in model(pixels, output_hidden_states=True).hidden_states[1:]],
    )


@pytest.mark.parametrize(
    ("vision", "first"),
    [
        ({}, 0),
        ({"vision_cfg": {"timm_model_name": "test_vit", "image_size": 160, "timm_pool": "token"}}, 0),
        ({"vision_cfg": {"layers": [1, 1, 1, 1], "width": 8, "head_width": 8, "image_size": 64}}, 1),
    ],
)
def test_open_clip(tmp_path, vision, first):
    def tokens_of(_, pixels):
        tower = open_clip.create_model(f"local-dir:{tmp_path / 'model'}").eval().visual
        found = tower.forward_intermediates(pixels, intermediates_only=True)["image_intermediates"]
        return [maps.flatten(2).mT for maps in found[first:]]  # a ResNet's first is its stem

    write_open_clip(tmp_path / "model", **vision)
    assert_layers(tmp_path, {"encoder": "open_clip", "name": "model"}, tokens_of)


def test_meru(tmp_path, tiny_meru):
    def tokens_of(layered, pixels):
        return layered.encoder.network[0].forward_intermediates(pixels, output_fmt="NLC", intermediates_only=True)

    assert_layers(tmp_path, tiny_meru, tokens_of)


def test_a_plug_in_may_offer_layers(tmp_path):
    (tmp_path / "own.py").write_text(PLUGIN)
    embedder = embedder_of(tmp_path, encoder="own:Layered", layers=2)
    np.testing.assert_allclose(embedder.files(FILES).parts[2], pixels_of(embedder)[:, 2].flatten(1))
    with pytest.raises(InputError, match="needs a method `encode_layers`"):
        embedder_of(tmp_path, encoder="own:Plain", layers=2)
    with pytest.raises(WeightsError, match="must be what `encode_images` returns"):
        embedder_of(tmp_path, encoder="own:Layered", layers=2, options={"gain": 2})
    with pytest.raises(WeightsError, match="and then each layer's vectors"):
        embedder_of(tmp_path, encoder="own:Layered", layers=2, options={"count": 1})


def test_layers_that_do_not_exist(tmp_path, tiny_dinov2):
    with pytest.raises(WeightsError, match="it has 2 blocks, so `layers` cannot have 3"):
        embedder_of(tmp_path, encoder="transformers", name=tiny_dinov2, layers=[1, 3])
    for bad in (0, -1, 1.5, "last", [[1]]):
        with pytest.raises(InputError, match="layers"):
            spec_of(tmp_path, encoder="transformers", name=tiny_dinov2, layers=bad)


def test_a_compiled_tower_gives_each_thread_its_own_layers(tmp_path, tiny_dinov2):
    embedder = embedder_of(tmp_path, encoder="transformers", name=tiny_dinov2, layers=[1, 2])
    tower, batches = embedder.encoder.tower, pixels_of(embedder)[:4].split(2)
    compiled = torch.inference_mode()(torch.compile(tower, backend="eager", dynamic=False, fullgraph=True))
    for batch in batches:
        with ThreadPoolExecutor(1) as thread:
            torch.testing.assert_close(thread.submit(compiled, batch).result(), tower(batch))


@pytest.mark.download
def test_dinov2_small_matches_layers_that_were_computed_without_orch(tmp_path, reference):
    stored = np.load((folder := reference / "data/fashion") / "dinov2-small.npz")
    files = [file_of(Image.open(folder / name)) for name in stored["images"][:6]]
    embedder = embedder_of(tmp_path, encoder="transformers", name="facebook/dinov2-small", layers=[2, 6, 9])
    for number, vectors in list(embedder.files(files).parts.items())[1:]:
        np.testing.assert_allclose(vectors, stored[f"layer_{number}"][:6], atol=2e-3, rtol=2e-3)
