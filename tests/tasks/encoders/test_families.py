"""The families of models that transformers, timm and open_clip offer, with seeded weights, against each library."""

import numpy as np
import open_clip
import pytest
import torch
import transformers

from tasks.errors import WeightsError
from tests.support.checkpoints import CPU, VISION, embedder_of, identify, shaken, spec_of, write_dual, write_open_clip
from tests.support.synthetic import file_of, make_image

IMAGES = [make_image(seed, size) for seed, size in enumerate([(64, 64), (97, 50), (33, 130)])]
FILES = list(map(file_of, IMAGES))
PROMPTS = ["a photo of a wet dog", "a cat"]
LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT = LAYERS | {"image_size": 64, "patch_size": 16}
SWIN = {"image_size": 64, "embed_dim": 16, "depths": [1, 1], "num_heads": [2, 2], "window_size": 4}
STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}

# Each family's configuration, and how many tokens come before the patches. With None, it gives a feature map.
BACKBONES = {
    "vit": (VIT, 1),
    "vit_mae": (VIT | {"mask_ratio": 0.0}, 1),
    "vit_msn": (VIT, 1),
    "deit": (VIT, 2),
    "beit": (VIT, 1),
    "data2vec-vision": (VIT, 1),
    "ijepa": (VIT, 0),
    "dinov2": (VIT, 1),
    "dinov3_vit": (VIT | {"num_register_tokens": 2}, 3),
    "clip_vision_model": (VIT, 1),
    "siglip_vision_model": (VIT, 0),
    "aimv2_vision_model": (VIT | {"use_head": False}, 0),
    "swin": (SWIN, 0),
    "swinv2": (SWIN, 0),
    "convnext": (STAGES | {"num_stages": 2}, None),
    "convnextv2": (STAGES | {"num_stages": 2}, None),
    "resnet": (STAGES | {"embedding_size": 8}, None),
    "regnet": (STAGES | {"embedding_size": 8, "groups_width": 8}, None),
}


def save(folder, model):
    processor = transformers.ViTImageProcessor(size={"height": 64, "width": 64})
    for part in (model, processor):
        part.save_pretrained(folder)
    return processor(images=IMAGES, return_tensors="pt")["pixel_values"]


@pytest.mark.parametrize("family", BACKBONES)
def test_a_backbone_of_transformers(tmp_path, family):
    settings, special = BACKBONES[family]
    model = model_of(family, **settings)
    with torch.no_grad():
        states = model(pixel_values=save(tmp_path / "model", model)).last_hidden_state
    expected = {"patch_mean": states.mean(dim=(2, 3)) if special is None else states[:, special:].mean(dim=1)}
    for pooling, vectors in (expected | ({"cls": states[:, 0]} if special else {})).items():
        embedder = embedder_of(tmp_path, encoder="transformers", name="model", pooling=pooling)
        np.testing.assert_allclose(embedder.files(FILES).vectors, vectors, atol=1e-4)


def model_of(family, **settings):
    torch.manual_seed(0)
    return shaken(transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **settings)))


def vectors_of(folder, **keys):
    return embedder_of(folder, encoder="transformers", name="model", **keys).files(FILES).vectors


@pytest.mark.parametrize(
    ("family", "settings", "patches"),
    [
        ("dinov3_convnext", STAGES, slice(1, None)),  # its first token is the mean of the others, and no parameter
        ("pixio", VIT | {"n_cls_tokens": 3}, slice(3, None)),
        ("yolos", VIT | {"image_size": [64, 64], "num_detection_tokens": 5}, slice(1, -5)),
        ("aimv2_vision_model", VIT, slice(None)),  # its `cls_token` belongs to the head
    ],
)
@torch.no_grad()
def test_the_patches_are_found_wherever_the_other_tokens_are(tmp_path, family, settings, patches):
    model = model_of(family, **settings)
    states = model(pixel_values=save(tmp_path / "model", model)).last_hidden_state
    np.testing.assert_allclose(vectors_of(tmp_path, pooling="patch_mean"), states[:, patches].mean(dim=1), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("pixio", VIT | {"n_cls_tokens": 3}),
        ("beit", VIT),
        ("siglip_vision_model", VIT),
        ("swin", SWIN),
        ("convnext", STAGES | {"num_stages": 2}),
    ],
)
@torch.no_grad()
def test_a_model_gives_its_own_embedding_by_default(tmp_path, family, settings):
    model = model_of(family, **settings)
    expected = model(pixel_values=save(tmp_path / "model", model)).pooler_output
    np.testing.assert_allclose(vectors_of(tmp_path), expected, atol=1e-4)


@pytest.mark.parametrize(("family", "pooling"), [("ijepa", "auto"), ("pixio", "cls"), ("aimv2_vision_model", "cls")])
def test_a_pooling_that_cannot_be_known_is_refused(tmp_path, family, pooling):
    save(tmp_path / "model", model_of(family, **VIT))
    with pytest.raises(WeightsError, match="pooling: patch_mean"):
        vectors_of(tmp_path, pooling=pooling)


@torch.no_grad()
def test_a_saved_image_tower_keeps_its_projection_or_names_it(tmp_path):
    model = shaken(transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig(**VIT, projection_dim=8)))
    expected = model(pixel_values=save(tmp_path / "model", model)).image_embeds
    np.testing.assert_allclose(vectors_of(tmp_path), expected, atol=1e-4)
    for pooling, geometry in (("auto", "spherical"), ("cls", "euclidean")):
        spec = spec_of(tmp_path, encoder="transformers", name="model", pooling=pooling)
        spec.load(weights := identify(tmp_path, spec), CPU)
        assert weights.traits.geometry == geometry
        assert ["visual_projection" in text for text in spec.concerns(weights, ())] == [True] * (pooling == "cls")


@pytest.mark.parametrize(
    ("family", "keys", "identity"),
    [
        ("dinov2", {}, {"pooling": "cls"}),
        ("dinov2", {"pooling": "patch_mean", "layers": 1}, {"pooling": "patch_mean"}),
        ("yolos", {"pooling": "cls"}, {"pooling": "cls"}),
        ("beit", {}, {"pooling": "auto"}),
        ("yolos", {"pooling": "patch_mean"}, {"pooling": "patch_mean", "corrected": "1"}),
        ("yolos", {"pooling": "cls", "layers": 1}, {"pooling": "cls", "corrected": "1"}),
        ("levit", {"pooling": "patch_mean"}, {"pooling": "patch_mean"}),
        ("levit", {"pooling": "patch_mean", "preprocess": {"crop": 9}}, {"pooling": "patch_mean", "corrected": "1"}),
    ],
)
def test_only_corrected_vectors_have_a_marked_identity(tmp_path, family, keys, identity):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path / "model")
    found = identify(tmp_path, spec_of(tmp_path, encoder="transformers", name="model", **keys)).identity
    assert found == identity | {"files": found["files"]}


@pytest.mark.parametrize("kind", ["LevitImageProcessor", "EfficientNetImageProcessor"])
@torch.no_grad()
def test_a_processor_with_rules_of_its_own_is_run_itself(tmp_path, kind):
    model, processor = model_of("resnet", **STAGES, embedding_size=8), getattr(transformers, kind)()
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    expected = model(**processor(images=IMAGES, return_tensors="pt")).pooler_output.flatten(1)
    np.testing.assert_allclose(vectors_of(tmp_path, decoder="uint8"), expected, atol=1e-4)
    with pytest.raises(WeightsError, match="resize, crop, mean, std"):
        vectors_of(tmp_path, preprocess={"interpolation": "bilinear"})


def test_weights_of_another_image_size_are_called_so(tmp_path):
    save(tmp_path / "model", model := model_of("vit", **VIT))
    model.config.image_size = 96
    model.config.save_pretrained(tmp_path / "model")
    with pytest.raises(WeightsError, match="another image size, of 4 x 4 patches rather than 6 x 6"):
        vectors_of(tmp_path)
    write_open_clip(tmp_path / "small")
    write_open_clip(tmp_path / "large", vision_cfg=VISION | {"image_size": 48})
    with pytest.raises(WeightsError, match="another image size, of 3 x 3 patches rather than 2 x 2"):
        embedder_of(tmp_path, encoder="open_clip", name="small", pretrained="large/open_clip_model.safetensors")


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("swin_tiny_patch4_window7_224", {"embed_dim": 12, "depths": [1] * 4, "num_heads": [1] * 4}),
        ("test_convnext", {}),
        ("test_vit", {"global_pool": "avg", "fc_norm": False}),
    ],
)
def test_a_network_of_timm(tmp_path, architecture, settings):
    torch.manual_seed(0)
    model = shaken(
        transformers.TimmWrapperModel(transformers.TimmWrapperConfig(architecture=architecture, model_args=settings))
    )
    model.config.pretrained_cfg = model.timm_model.pretrained_cfg
    model.save_pretrained(tmp_path / "model")
    pixels = transformers.AutoImageProcessor.from_pretrained(tmp_path / "model")(images=IMAGES)["pixel_values"]
    with torch.no_grad():
        states, network = model.timm_model.forward_features(pixels), model.timm_model
        expected = (
            states.mean(dim=(2, 3)) if "convnext" in architecture else network.forward_head(states, pre_logits=True)
        )
    embedder = embedder_of(tmp_path, encoder="transformers", name="model", pooling="patch_mean")
    np.testing.assert_allclose(embedder.files(FILES).vectors, expected, atol=1e-4)


@torch.no_grad()
def test_a_network_that_returns_only_its_class_token_has_no_patches(tmp_path):
    config = transformers.TimmWrapperConfig(architecture="pit_ti_224", model_args={"depth": [1, 1, 1]})
    model = shaken(transformers.TimmWrapperModel(config))
    model.config.pretrained_cfg = model.timm_model.pretrained_cfg
    model.save_pretrained(tmp_path / "model")
    pixels = transformers.AutoImageProcessor.from_pretrained(tmp_path / "model")(images=IMAGES)["pixel_values"]
    np.testing.assert_allclose(vectors_of(tmp_path), model(pixels).pooler_output, atol=1e-4)
    with pytest.raises(WeightsError, match="no patches"):
        vectors_of(tmp_path, pooling="patch_mean")


@pytest.mark.parametrize("family", ["siglip2", "metaclip_2", "aimv2"])
def test_a_model_of_transformers_with_texts(tmp_path, family):
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_dual(tmp_path / "clip", "clip"))
    text = LAYERS | {
        "max_position_embeddings": 48,
        "vocab_size": len(tokenizer),
        "eos_token_id": tokenizer.eos_token_id,
    }
    vision, processor = VIT, transformers.CLIPImageProcessor(size={"shortest_edge": 64}, crop_size=64)
    if family == "siglip2":
        vision, processor = LAYERS | {"num_patches": 16}, transformers.Siglip2ImageProcessor(max_num_patches=24)
    model = shaken(
        transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
        )
    )
    for part in (model, tokenizer, processor):
        part.save_pretrained(tmp_path / "model")
    padding = {"padding": "max_length", "max_length": 48} if family == "siglip2" else {"padding": True}
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")(PROMPTS, **padding, return_tensors="pt")
    with torch.no_grad():
        texts = model.get_text_features(**{"input_ids": tokens["input_ids"]} if family == "siglip2" else tokens)
        images = model.get_image_features(**processor(images=IMAGES, return_tensors="pt"))
    embedder = embedder_of(tmp_path, encoder="transformers", name="model")
    np.testing.assert_allclose(embedder.files(FILES).vectors, images.pooler_output, atol=1e-4)
    np.testing.assert_allclose(embedder.texts(PROMPTS).vectors, texts.pooler_output, atol=1e-4)


@pytest.mark.parametrize(
    "vision",
    [
        {"image_size": 64, "layers": [1, 1, 1, 1], "width": 8, "patch_size": None},
        {"image_size": 64, "timm_model_name": "test_convnext", "timm_pool": "", "timm_proj": "linear"},
        {"image_size": 160, "timm_model_name": "test_vit", "timm_pool": "avg", "timm_proj": "linear"},
        {"image_size": 32, "layers": 2, "width": 64, "patch_size": 16, "pool_type": "avg", "no_ln_pre": True},
    ],
    ids=["resnet", "convnext", "timm-vit", "clipa"],
)
def test_an_image_tower_of_open_clip(tmp_path, vision):
    folder = write_open_clip(tmp_path / "model", vision_cfg=vision)
    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}")
    with torch.no_grad():
        expected = model.eval().encode_image(torch.stack(list(map(transform, IMAGES))))
    found = embedder_of(tmp_path, encoder="open_clip", name="model").files(FILES).vectors
    np.testing.assert_allclose(found, expected, atol=1e-4)
