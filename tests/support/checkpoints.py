"""Small models with seeded weights, saved in the real formats."""

import json
import signal
import string
from pathlib import Path

import numpy as np
import open_clip
import torch
import transformers
from omegaconf import OmegaConf
from safetensors.torch import save_file

from orchestrator.cache.store import Cache
from orchestrator.sweepfile.load import load_sweep
from tasks.encoders.base import Lookup
from tasks.encoders.embedder import Embedder
from tasks.images.decoding import Rendering
from tests.support.synthetic import write_sweep

CPU = torch.device("cpu")
VISION = {"image_size": 32, "layers": 2, "width": 32, "head_width": 16, "patch_size": 16}
TEXT = {"context_length": 24, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 2}


def spec_of(folder, **keys):
    return load_sweep(write_sweep(folder, models={"model": json.loads(json.dumps(keys, default=str))})).models["model"]


def identify(folder, spec, online=True):
    cache = Cache(folder / "cache")
    return spec.identify(Lookup(cache.file_digest, cache.downloads, online))


class FileEmbedder(Embedder):
    rendering = Rendering()

    def files(self, files, precision="float32", total=0):
        """Decode image files and embed them."""
        return self.images(self.decode(files, self.rendering), precision, total)


def embedder_of(folder, device=CPU, **keys):
    """The model that a sweep file with these keys gives."""
    spec = spec_of(folder, **keys)
    embedder = FileEmbedder(spec.load(identify(folder, spec), device), device, 2, quick_resize=spec.decoder == "uint8")
    embedder.rendering = spec.preprocess.rendering()
    embedder.profile()
    return embedder


def shaken(model):
    """With no weight left at 0 or 1, so that leaving one out would show."""
    with torch.no_grad():
        for weights in model.parameters():
            weights += 0.05 * torch.randn_like(weights)
    return model.eval()


def write_open_clip(folder, text=(), preprocess=(), **architecture):
    torch.manual_seed(0)
    folder.mkdir(parents=True)
    architecture = {"embed_dim": 16, "vision_cfg": VISION, "text_cfg": TEXT | dict(text)} | architecture
    config = {"model_cfg": architecture, "preprocess_cfg": dict(preprocess)}
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    save_file(
        shaken(open_clip.create_model(f"local-dir:{folder}")).state_dict(), folder / "open_clip_model.safetensors"
    )
    return folder


def write_meru(path, hyperbolic=True, seed=0, side=2):
    """With training state beside the model, as the published files have."""
    width, text = 64, 128
    shapes = {
        "visual.cls_token": (1, 1, width),
        "visual.pos_embed": (1, 1 + side**2, width),
        "textual.posit_embed": (77, text),
    }
    shapes |= {"textual.token_embed.weight": (49408, text), "visual_proj.weight": (16, width)}
    shapes |= {"textual_proj.weight": (16, text)}
    layers = {"visual.patch_embed.proj.": (width, 3, 16, 16), "visual.norm.": (width,), "textual.ln_final.": (text,)}
    for prefix, d, names in (
        ("visual.blocks", width, ("norm1.", "attn.qkv.", "attn.proj.", "norm2.", "mlp.fc1.", "mlp.fc2.")),
        ("textual.resblocks", text, ("ln_1.", "attn.in_proj_", "attn.out_proj.", "ln_2.", "mlp.c_fc.", "mlp.c_proj.")),
    ):
        sizes = ((d,), (3 * d, d), (d, d), (d,), (4 * d, d), (d, 4 * d))
        layers |= {f"{prefix}.{n}.{name}": size for n in range(2) for name, size in zip(names, sizes, strict=True)}
    for name, size in layers.items():
        shapes |= {f"{name}weight": size, f"{name}bias": size[:1]}
    torch.manual_seed(seed)
    state = {k: 0.1 * torch.randn(size) + (len(size) == 1 and k.endswith("weight")) for k, size in shapes.items()}
    state |= {"pixel_mean": torch.full((3, 1, 1), 0.4), "pixel_std": torch.full((3, 1, 1), 0.25)}
    state |= {"logit_scale": torch.tensor(2.0), "textual.attn_mask": torch.ones(77, 77, dtype=torch.bool).triu(1)}
    if hyperbolic:
        state |= {k: torch.tensor(v).log() for k, v in (("curv", 0.3), ("visual_alpha", 0.2), ("textual_alpha", 0.1))}
    torch.save({"model": state, **training_state()}, path)
    return path


def training_state():
    """What MERU's trainer saves beside the model. `betas` is an OmegaConf list, which pickles its whole config.

    That config names the hyperbolic parameters even in the CLIP baseline, which has none.
    """
    decay = {"weight_decay": "${..weight_decay}", "exclude_params": ["logit_scale", "visual_alpha", "curv"]}
    optimizer = {"_target_": torch.optim.AdamW, "params": decay, "betas": (0.9, 0.98), "weight_decay": 0.2}
    train = {"output": Path("output"), "seed": "${oc.decode:'0'}", "mode": signal.Signals.SIGINT}
    config = OmegaConf.create({"optim": {"optimizer": optimizer}, "train": train}, flags={"allow_objects": True})
    OmegaConf.get_cache(config)["resolver"]["key"] = 1
    state = {0: {"step": torch.tensor(10.0), "exp_avg": torch.ones(3)}}
    groups = [{"lr": np.float64(0.1), "betas": config.optim.optimizer.betas, "params": [0]}]
    return {"iteration": 10, "optimizer": {"state": state, "param_groups": groups}, "scaler": {"scale": 65536.0}}


def write_projection(path, text_width=16, width=24, second="hidden_layers.0"):
    torch.manual_seed(0)
    shapes = {"linear_layer.weight": (width, text_width), f"{second}.weight": (width, width)}
    shapes |= {"linear_layer.bias": (width,), f"{second}.bias": (width,)}
    torch.save({key: 0.3 * torch.randn(shape) for key, shape in shapes.items()}, path)
    return path


def write_dual(folder, kind, **text_settings):
    """A CLIP or a SigLIP of transformers, with a tokenizer of single characters."""
    torch.manual_seed(0)
    folder.mkdir(parents=True)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision, text = sizes | {"image_size": 32, "patch_size": 16}, sizes | {"max_position_embeddings": 48}
    characters = string.ascii_lowercase + string.digits + string.punctuation
    if kind == "clip":
        tokens = [*characters, *(f"{c}</w>" for c in characters), "<|startoftext|>", "<|endoftext|>"]
        tokenizer = transformers.CLIPTokenizer(vocab={token: n for n, token in enumerate(tokens)}, merges=[])
        text |= {"vocab_size": len(tokens), "bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1}
        config = transformers.CLIPConfig(text_config=text | text_settings, vision_config=vision, projection_dim=16)
        processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    else:
        import sentencepiece

        with (folder / "spiece.model").open("wb") as file:
            sentences = iter([" ".join(characters)] * 10)
            options = {"model_type": "char", "vocab_size": len(characters) + 4, "minloglevel": 2}
            sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=file, **options)
        tokenizer = transformers.SiglipTokenizer(str(folder / "spiece.model"))
        text |= {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2}
        config = transformers.SiglipConfig(text_config=text, vision_config=vision)
        processor = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    for part in (shaken(transformers.AutoModel.from_config(config)), tokenizer, processor):
        part.save_pretrained(folder)
    return folder
