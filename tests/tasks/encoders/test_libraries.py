"""Each encoder gives its library's own features, from files of the real formats."""

import json
import shutil

import huggingface_hub.constants
import numpy as np
import open_clip
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torchvision import transforms

from tasks.encoders import open_clip as finding
from tasks.encoders.models.causal import CausalTower
from tasks.encoders.models.plugin import Plugin
from tasks.errors import InputError, WeightsError
from tests.support.checkpoints import CPU, TEXT, VISION, embedder_of, identify, spec_of, write_dual, write_open_clip
from tests.support.synthetic import file_of, make_image

IMAGES = [make_image(seed, size) for seed, size in enumerate([(40, 48), (97, 50), (33, 130), (32, 32), (9, 7)])]
FILES = list(map(file_of, IMAGES))
PROMPTS = ["a photo of a wet dog", "a photo of a wet cat", "A  Photo", "", "caf\xe9 &amp; t_shirt's 007", "long " * 90]


def assert_features(embedder, images, texts=None):
    np.testing.assert_allclose(embedder.files(FILES).vectors, images, atol=1e-4)
    if texts is not None:
        np.testing.assert_allclose(embedder.texts(PROMPTS).vectors, texts, atol=1e-4)


@torch.inference_mode()
def open_clip_features(name, transform=None, **options):
    model, _, own = open_clip.create_model_and_transforms(name, **options)
    pixels = torch.stack(list(map(transform or own, IMAGES)))
    return model.eval().encode_image(pixels), model.encode_text(open_clip.get_tokenizer(name)(PROMPTS))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Put a folder's files into a hub cache of the test's own, as a download leaves them."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def publish(repository, folder):
        root = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
        shutil.copytree(folder, root / "snapshots" / ("c" * 40))
        (root / "refs").mkdir()
        (root / "refs" / "main").write_text("c" * 40)

    return publish


@pytest.fixture
def tiny_architecture(tmp_path, monkeypatch):
    """Make `Tiny` one of open_clip's architectures, with a QuickGELU twin and a tag that needs it."""
    paths = {name: tmp_path / f"{name}.json" for name in ("Tiny", "Tiny-quickgelu")}
    for name, path in paths.items():
        config = {"embed_dim": 16, "vision_cfg": VISION, "text_cfg": TEXT} | (
            {"quick_gelu": True} if "-" in name else {}
        )
        path.write_text(json.dumps(config))
        monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, name, config)
    monkeypatch.setattr(finding, "architectures", lambda: paths)
    tag = {"hf_hub": "lab/tiny/", "quick_gelu": True, "mean": (0.5,) * 3, "std": (0.4,) * 3}
    monkeypatch.setitem(finding._pretrained()._PRETRAINED, "Tiny", {"first": tag})


@pytest.mark.parametrize(
    ("settings", "shares_prefixes"),
    [
        ({}, True),
        ({"quick_gelu": True, "preprocess": {"mean": [0.5] * 3, "resize_mode": "squash"}}, True),
        ({"custom_text": True, "text": {"ls_init_value": 0.5, "proj_bias": True}}, True),
        ({"text": {"no_causal_mask": True}, "preprocess": {"resize_mode": "longest"}}, False),
        ({"text": {"pool_type": "last"}, "preprocess": {"interpolation": "bilinear"}}, False),
    ],
)
def test_open_clip_from_a_folder(tmp_path, settings, shares_prefixes):
    folder = write_open_clip(tmp_path / "model", **settings)
    embedder = embedder_of(tmp_path, encoder="open_clip", name="model")
    assert_features(embedder, *open_clip_features(f"local-dir:{folder}"))
    assert isinstance(embedder.encoder.text_tower, CausalTower) == shares_prefixes


def test_a_full_size_architecture_from_a_training_checkpoint(tmp_path):
    torch.manual_seed(0)
    state = open_clip.create_model("ViT-S-32-alt").state_dict()
    torch.save(
        {"epoch": 1, "state_dict": {f"module.{k}": v for k, v in state.items()}}, file := tmp_path / "epoch_1.pt"
    )
    embedder = embedder_of(tmp_path, encoder="open_clip", name="vit-s/32-alt", pretrained="epoch_1.pt")
    assert_features(embedder, *open_clip_features("ViT-S-32-alt", pretrained=str(file)))


def test_open_clip_from_the_hub(tmp_path, tiny_clip, hub):
    hub("lab/tiny", tiny_clip)
    embedder = embedder_of(tmp_path, encoder="open_clip", name="hf-hub:lab/tiny")
    assert_features(embedder, *open_clip_features(f"local-dir:{tiny_clip}"))


@pytest.mark.usefixtures("tiny_architecture")
def test_a_tag_brings_its_activation_and_its_statistics(tmp_path, tiny_clip, hub):
    hub("lab/tiny", tiny_clip)
    file, statistics = (
        str(tiny_clip / "open_clip_model.safetensors"),
        {"image_mean": (0.5,) * 3, "image_std": (0.4,) * 3},
    )
    embedder = embedder_of(tmp_path, encoder="open_clip", name="Tiny", pretrained="first")
    assert_features(embedder, *open_clip_features("Tiny-quickgelu", pretrained=file, **statistics))
    with pytest.raises(AssertionError):
        assert_features(embedder, *open_clip_features("Tiny", pretrained=file, **statistics))
    with pytest.raises(WeightsError, match="these weights need QuickGELU"):
        embedder_of(tmp_path, encoder="open_clip", name="Tiny", pretrained="first", quick_gelu=False)


@pytest.mark.parametrize(("tag", "quick"), [("openai", True), ("laion2b_s32b_b82k", False), ("dfn2b", True)])
def test_the_published_tags_of_vit_l(tmp_path, tiny_clip, hub, tag, quick):
    hub(open_clip.get_pretrained_cfg("ViT-L-14", tag)["hf_hub"].rstrip("/"), tiny_clip)
    weights = identify(tmp_path, spec_of(tmp_path, encoder="open_clip", name="ViT-L-14", pretrained=tag))
    assert weights.identity["architecture"]["quick_gelu"] == quick and not weights.warnings


@pytest.mark.usefixtures("tiny_architecture")
@pytest.mark.parametrize(
    ("keys", "beside", "quick", "doubted"),
    [
        ({"name": "Tiny"}, False, False, True),
        ({"name": "Tiny", "quick_gelu": False}, False, False, False),
        ({"name": "Tiny", "quick_gelu": True}, False, True, False),
        ({"name": "Tiny-quickgelu"}, False, True, False),
        ({"name": "Tiny"}, True, True, False),
    ],
)
def test_the_activation_of_a_file(tmp_path, tiny_clip, keys, beside, quick, doubted):
    file = tiny_clip / "open_clip_model.safetensors"
    spec = spec_of(tmp_path, encoder="open_clip", pretrained=file if beside else shutil.copy(file, tmp_path), **keys)
    weights = identify(tmp_path, spec)
    assert weights.identity["architecture"]["quick_gelu"] == quick
    assert any(item.use == "undecided" and "quick_gelu" in item.detail for item in weights.account) == doubted


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state | {"visual.positional_embedding": torch.ones(10, 32)}, "1 tensor of another shape"),
        (lambda state: {k: v for k, v in state.items() if "ln_final" not in k}, "2 tensors missing"),
        (lambda state: state | {"visual.extra": torch.ones(1)}, "1 tensor unexpected"),
    ],
)
def test_weights_are_never_loaded_in_part_or_resized(tmp_path, tiny_clip, change, message):
    save_file(change(load_file(tiny_clip / "open_clip_model.safetensors")), tmp_path / "other.safetensors")
    with pytest.raises(WeightsError, match=f"other.safetensors is not a checkpoint of .*{message}"):
        embedder_of(tmp_path, encoder="open_clip", name=tiny_clip, pretrained="other.safetensors")


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ({"name": "ViT-L14", "pretrained": "openai"}, InputError, "Did you mean 'ViT-L-14'"),
        ({"name": "ViT-L-14"}, InputError, "'pretrained' is missing.*openai"),
        ({"name": "ViT-L-14", "pretrained": "opnai"}, WeightsError, "Did you mean 'openai'"),
        ({"name": "ViT-L-14", "pretrained": "openai"}, WeightsError, "timm/vit_large.*set `pretrained` to its file"),
        ({"name": "ViT-L-14", "pretrained": "gone.pt"}, WeightsError, "gone.pt is missing"),
    ],
)
def test_open_clip_weights_that_cannot_be_had(tmp_path, keys, error, message):
    with pytest.raises(error, match=message):
        embedder_of(tmp_path, encoder="open_clip", **keys)


def test_overridden_preprocessing(tmp_path, tiny_clip):
    override = {"resize": 40, "squash": True, "mean": [0.4, 0.5, 0.6], "std": 0.2, "interpolation": "bilinear"}
    steps = [transforms.Resize((40, 40)), transforms.CenterCrop(32), transforms.ToTensor()]
    transform = transforms.Compose([*steps, transforms.Normalize([0.4, 0.5, 0.6], [0.2] * 3)])
    embedder = embedder_of(tmp_path, encoder="open_clip", name=tiny_clip, preprocess=override)
    assert_features(embedder, *open_clip_features(f"local-dir:{tiny_clip}", transform))


@pytest.mark.parametrize(
    ("override", "message"),
    [({"resize": 16}, "crop 32 pixels out of 16"), ({"resize": 64, "crop": 64}, "64 x 64 pixels")],
)
def test_preprocessing_that_the_model_cannot_take(tmp_path, tiny_clip, override, message):
    with pytest.raises(WeightsError, match=message):
        embedder_of(tmp_path, encoder="open_clip", name=tiny_clip, preprocess=override)


@pytest.mark.parametrize(("kind", "settings"), [("clip", {}), ("clip", {"eos_token_id": 2}), ("siglip", {})])
@torch.inference_mode()
def test_clip_and_siglip_of_transformers(tmp_path, kind, settings):
    folder = write_dual(tmp_path / "model", kind, **settings)
    model, processor = (
        transformers.AutoModel.from_pretrained(folder),
        transformers.AutoProcessor.from_pretrained(folder),
    )
    padding = "longest" if kind == "clip" else "max_length"
    tokens = processor.tokenizer(PROMPTS, padding=padding, truncation=True, max_length=48, return_tensors="pt")
    texts = model.get_text_features(**tokens if kind == "clip" else {"input_ids": tokens["input_ids"]})
    images = model.get_image_features(**processor(images=IMAGES, return_tensors="pt"))
    embedder = embedder_of(tmp_path, encoder="transformers", name="model")
    assert_features(embedder, images.pooler_output, texts.pooler_output)
    assert isinstance(embedder.encoder.text_tower, CausalTower) == (kind == "clip")
    assert (embedder.encoder.preprocess.crop, embedder.encoder.preprocess.squash) == (32, kind == "siglip")
    traits = identify(tmp_path, spec_of(tmp_path, encoder="transformers", name="model")).traits
    assert (traits.geometry, traits.has_text) == ("spherical", True)


def test_a_clip_without_its_tokenizer_is_refused(tmp_path):
    for file in write_dual(tmp_path / "model", "clip").glob("tokenizer*"):
        file.unlink()
    with pytest.raises(WeightsError, match="tokenizer"):
        embedder_of(tmp_path, encoder="transformers", name="model")


@pytest.mark.parametrize("pooling", ["cls", "patch_mean"])
@torch.inference_mode()
def test_a_backbone(tmp_path, tiny_dinov2, pooling):
    inputs = transformers.AutoImageProcessor.from_pretrained(tiny_dinov2)(images=IMAGES, return_tensors="pt")
    states = transformers.AutoModel.from_pretrained(tiny_dinov2)(**inputs).last_hidden_state
    embedder = embedder_of(tmp_path, encoder="transformers", name=tiny_dinov2, pooling=pooling)
    assert_features(embedder, states[:, 0] if pooling == "cls" else states[:, 3:].mean(dim=1))
    assert (embedder.encoder.preprocess.resize, embedder.encoder.preprocess.crop) == (32, 28)


def test_a_meru_checkpoint_from_the_hub(tmp_path, tiny_meru, hub):
    hub("lab/meru", (tmp_path / tiny_meru["checkpoint"]).parent)
    on_hub = identify(tmp_path, spec_of(tmp_path, encoder="meru", checkpoint="hf://lab/meru/weights.pth"))
    assert on_hub.identity == identify(tmp_path, spec_of(tmp_path, **tiny_meru)).identity
    with pytest.raises(WeightsError, match=r"other\.pth of 'lab/meru'.*set `checkpoint` to its file"):
        embedder_of(tmp_path, encoder="meru", checkpoint="hf://lab/meru/other.pth")


def test_a_task_head_may_be_left_over_but_no_layer(tmp_path, tiny_dinov2):
    folder = shutil.copytree(tiny_dinov2, tmp_path / "model")
    transformers.AutoModelForImageClassification.from_pretrained(tiny_dinov2).save_pretrained(folder)
    expected = embedder_of(tmp_path, encoder="transformers", name=tiny_dinov2).files(FILES).vectors
    assert_features(embedder_of(tmp_path, encoder="transformers", name=folder), expected)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"num_hidden_layers": 1, "out_features": None, "out_indices": None})
    )
    with pytest.raises(WeightsError, match=r"unexpected.*layer\.1"):
        embedder_of(tmp_path, encoder="transformers", name=folder)


@pytest.mark.parametrize(
    ("settings", "message"), [({"resize": 64}, "crop 224 pixels out of 64"), ({"interpolation": "nearest"}, "bicubic")]
)
def test_a_plug_ins_preprocessing_is_checked(settings, message):
    with pytest.raises(WeightsError, match=message):
        Plugin(type("Mine", (), {"preprocess": settings, "__init__": lambda self, device: None}), {}, False, CPU)


@pytest.mark.usefixtures("tiny_architecture")
def test_a_bare_file_gets_the_preprocessing_beside_it_or_else_its_architectures(tmp_path):
    folder = write_open_clip(tmp_path / "model", preprocess={"mean": [0.1] * 3, "resize_mode": "squash"})
    expected = open_clip_features(f"local-dir:{folder}")
    file = (folder / "open_clip_model.safetensors").rename(folder / "epoch_3.safetensors")
    assert_features(embedder_of(tmp_path, encoder="open_clip", name="Tiny", pretrained=file), *expected)
    (folder / "open_clip_config.json").unlink()
    expected = open_clip_features("Tiny", pretrained=str(file), image_mean=(0.5,) * 3, image_std=(0.4,) * 3)
    assert_features(embedder_of(tmp_path, encoder="open_clip", name="Tiny", pretrained=file), *expected)


def test_the_usual_preprocessing_of_published_architectures():
    assert finding.usual_preprocess("ViT-B-16-SigLIP")[0]["mean"] == (0.5, 0.5, 0.5)
    usual, disputed = finding.usual_preprocess("ViT-L-14")
    assert not usual and "mean" in disputed


def test_an_adapter_is_refused_and_other_weights_are_named(tmp_path, tiny_dinov2, tiny_clip):
    for kind, source in (("transformers", tiny_dinov2), ("open_clip", tiny_clip)):
        (shutil.copytree(source, tmp_path / kind) / "finetuned.pt").touch()
        spec = spec_of(tmp_path, encoder=kind, name=tmp_path / kind)
        assert [item.name for item in identify(tmp_path, spec).account if item.use == "unused"] == ["finetuned.pt"]
        (tmp_path / kind / "adapter_model.safetensors").touch()
        with pytest.raises(WeightsError, match="has an adapter"):
            identify(tmp_path, spec)


def test_float32_stays_exact_after_a_program_has_allowed_less(tmp_path, tiny_clip):
    expected = embedder_of(tmp_path, encoder="open_clip", name=tiny_clip).files(FILES).vectors
    torch.set_float32_matmul_precision("medium")
    embedder = embedder_of(tmp_path, encoder="open_clip", name=tiny_clip)
    assert torch.backends.cuda.matmul.fp32_precision == torch.backends.cudnn.conv.fp32_precision == "ieee"
    np.testing.assert_array_equal(embedder.files(FILES).vectors, expected)


@pytest.mark.download
def test_the_size_of_a_model_on_the_hub_counts_its_weights(tmp_path):
    spec = spec_of(tmp_path, encoder="transformers", name="facebook/dinov2-small")
    assert spec.size(identify(tmp_path, spec)) == pytest.approx(88e6, rel=0.02)
