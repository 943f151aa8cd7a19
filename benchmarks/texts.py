"""Pair prompts a second, from strings to features, beside open_clip's own `encode_text`."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import open_clip
import torch

from tasks.checkpoints.guard import content_digest
from tasks.datasets.labels import Labels
from tasks.datasets.prompts import Prompts
from tasks.encoders.base import Lookup
from tasks.encoders.embedder import Embedder
from tasks.encoders.open_clip import OpenClipSpec

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BLOCK = (20, 541)
REQUEST = 8192 if DEVICE.type == "cuda" else 1024
BASELINE_PROMPTS = 4096 if DEVICE.type == "cuda" else 256


def block_of_prompts(folder: Path | None) -> list[str]:
    """Twenty attributes, evenly spaced through their list, by all objects."""
    if folder:
        attrs, objs = (sorted((folder / name).read_text().splitlines()) for name in ("attrs.txt", "objs.txt"))
    else:
        words = [
            word[:-4] for word in open_clip.SimpleTokenizer().encoder if word.endswith("</w>") and word[:-4].isalpha()
        ]
        attrs, objs = words[1000:1440], words[2000 : 2000 + BLOCK[1]]
    labels = Labels(tuple(attrs[:: len(attrs) // BLOCK[0]][: BLOCK[0]]), tuple(objs), np.empty(0), np.empty(0))
    return sorted(Prompts().fill("pair", labels, range(len(labels.attrs) * len(objs))))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labels", type=Path, help="a folder with attrs.txt and objs.txt; by default, common words")
    parser.add_argument("--model", default="ViT-B-16")
    options = parser.parse_args()
    prompts, model = block_of_prompts(options.labels), open_clip.create_model(options.model).to(DEVICE).eval()
    with tempfile.TemporaryDirectory() as folder:
        torch.save(model.state_dict(), file := Path(folder, "random.pt"))
        spec = OpenClipSpec(encoder="open_clip", name=options.model, pretrained=str(file))
        embedder = Embedder(
            spec.load(spec.identify(Lookup(content_digest, Path(folder), online=False)), DEVICE), DEVICE, 1
        )
    print(
        f"{options.model}, random weights, {len(prompts):,} prompts of {options.labels or 'common words'}, on {DEVICE}."
    )

    rows = np.linspace(0, len(prompts) - 1, BASELINE_PROMPTS).astype(int)
    tokens, rates = open_clip.get_tokenizer(options.model)([prompts[row] for row in rows]).to(DEVICE), {}
    for size in (16, 64, 256):
        began = time.perf_counter()
        expected = torch.cat([model.encode_text(batch) for batch in tokens.split(size)]).cpu().numpy()
        rates[size] = len(rows) / (time.perf_counter() - began)
    began = time.perf_counter()
    parts = [embedder.texts(prompts[start : start + REQUEST]).vectors for start in range(0, len(prompts), REQUEST)]
    rate, (size, best) = len(prompts) / (time.perf_counter() - began), max(rates.items(), key=lambda item: item[1])
    print(f"  encode_text  {best:7,.1f}/s, on {len(rows)} of them, already tokenised, at its best batch size of {size}")
    print(f"  orch         {rate:7,.1f}/s, {rate / best:.1f} times faster")
    print(f"  largest difference {abs(np.concatenate(parts)[rows] - expected).max():.1e}")


if __name__ == "__main__":
    main()
