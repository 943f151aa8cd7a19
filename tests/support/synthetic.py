"""Small seeded datasets, in memory and as the files that users write."""

import csv
import io

import numpy as np
import yaml
from PIL import Image

from tasks.datasets.labels import SPLITS, Labels
from tasks.datasets.prompts import Prompts
from tasks.embeddings import Embeddings, TextTable


def make_labels(seed=0, attrs=5, objs=6, most=6):
    """Two thirds of the pairs are seen, with 1 to `most` training images; most pairs have val and test images."""
    random, rows = np.random.default_rng(seed), []
    for attr in range(attrs):
        for obj in range(objs):
            seen = (attr + obj) % 3 > 0
            counts = (random.integers(1, most + 1) * seen, random.integers(0, 3), random.integers(0, 5))
            rows += [(f"a{attr}", f"o{obj}", s) for s, count in zip(SPLITS, counts, strict=True) for _ in range(count)]
    return Labels.from_names(*zip(*(rows[row] for row in random.permutation(len(rows))), strict=True))


def make_embeddings(labels, geometry="euclidean", seed=0, width=10, scale=0.15, noise=1.0):
    """Images and prompts that are an offset, plus their concepts' directions, plus noise."""
    random, (attrs, objs) = np.random.default_rng(seed), labels.shape
    offset, of_attr, of_obj = (random.normal(size=(count, width)) for count in (1, attrs, objs))
    of_pair = (of_attr[:, None] + of_obj[None]).reshape(-1, width)

    def noisy(centres):
        spread = noise * random.normal(size=centres.shape) * np.linspace(0.5, 1.5, width)
        return (scale * (2 * offset + centres + spread)).astype(np.float32)

    kinds = {"pair": of_pair, "attr": of_attr, "obj": of_obj}
    texts = {kind: TextTable(np.arange(len(centres)), noisy(centres)) for kind, centres in kinds.items()}
    return Embeddings(labels, noisy(of_pair[labels.pairs]), geometry, 0.7 if geometry == "hyperbolic" else None), texts


def write_table(folder, labels, suffix=".png"):
    """Write labels.csv, and return the images' names."""
    folder.mkdir(parents=True, exist_ok=True)
    names = [f"images/{row}{suffix}" for row in range(len(labels.pairs))]
    with (folder / "labels.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "attr", "obj", "split"])
        for name, pair, split in zip(names, labels.pairs, labels.splits, strict=True):
            attr, obj = divmod(pair, labels.shape[1])
            writer.writerow([name, labels.attrs[attr], labels.objs[obj], SPLITS[split]])
    return names


def make_image(seed, size=(40, 48)):
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.BICUBIC)


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def write_image(path, seed, size=(40, 48)):
    path.parent.mkdir(parents=True, exist_ok=True)
    make_image(seed, size).save(path)


def write_images(folder, labels, suffix=".png"):
    names = write_table(folder, labels, suffix)
    for seed, name in enumerate(names):
        write_image(folder / name, seed)
    return names


def stored_arrays(names, embeddings, texts):
    """The arrays of a `precomputed` file, under the default prompts."""
    prompts = [p for kind, table in texts.items() for p in Prompts().fill(kind, embeddings.labels, table.numbers)]
    return {
        "images": np.array(names[::-1]),
        "image_embeddings": embeddings.vectors[::-1].copy(),
        "texts": np.array(prompts),
        "text_embeddings": np.concatenate([table.vectors for table in texts.values()]),
    }


def write_sweep(folder, **keys):
    """Write sweep.yaml; by default over the table and the embeddings that the `stored` fixture writes."""
    defaults = {
        "name": "test",
        "models": {"mine": {"encoder": "precomputed", "path": "mine.npz"}},
        "datasets": {"toy": {"format": "table", "path": "labels.csv"}},
    }
    path = folder / "sweep.yaml"
    path.write_text(yaml.safe_dump(defaults | keys, sort_keys=False))
    return path


def observed(settings, evaluation, embeddings, texts):
    """Fit one method as a cell does, and return what it makes of the test images."""
    from tasks.model.estimator import Estimator, observe
    from tasks.model.vector_scoring import VectorScoring

    estimator = Estimator(settings, VectorScoring(settings, embeddings, texts))
    return observe("test", estimator.fit([evaluation]))[0]
