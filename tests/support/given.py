"""Files of scores, computed with NumPy alone from a file of embeddings."""

from itertools import product

import numpy as np
import polars as pl

from tests.support.synthetic import write_sweep


def cosine_arrays(table, embeddings, *, separate=False):
    """The arrays of a `scores` file with the zero-shot cosines, with images and columns shuffled."""
    stored, random, labels = dict(np.load(embeddings)), np.random.default_rng(0), pl.read_csv(table)
    attrs, objs = (random.permutation(sorted(set(labels[kind]))) for kind in ("attr", "obj"))
    order, places = random.permutation(len(stored["images"])), {text: n for n, text in enumerate(stored["texts"])}

    def cosines(prompts):
        texts = stored["text_embeddings"][[places[prompt.lower()] for prompt in prompts]]
        images, texts = (each.astype(np.float64) for each in (stored["image_embeddings"][order], texts))
        return images @ texts.T / np.outer(np.linalg.norm(images, axis=1), np.linalg.norm(texts, axis=1))

    if separate:
        of_attrs, of_objs = (f"a photo of something {attr}" for attr in attrs), (f"a photo of a {obj}" for obj in objs)
        arrays = {"attrs": attrs, "attr_scores": cosines(of_attrs), "objs": objs, "obj_scores": cosines(of_objs)}
    else:
        pairs = random.permutation(list(product(attrs, objs)))
        arrays = {"pairs": pairs, "scores": cosines(f"a photo of a {attr} {obj}" for attr, obj in pairs)}
    return {"images": stored["images"][order], **arrays}


def write_scores_sweep(folder, experiments, **keys):
    """Write a sweep of the `stored` embeddings and the scores in ours.npz."""
    ours = {"encoder": "scores", "path": "ours.npz", "display_name": "Our net", **keys}
    models = {"mine": {"encoder": "precomputed", "path": "mine.npz"}, "ours": ours}
    return write_sweep(folder, models=models, experiments=experiments)
