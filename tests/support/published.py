"""A small dataset, and its files as the Hugging Face `datasets` library lays them out."""

import csv
import json
from itertools import product

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.synthetic import file_of, make_image

ATTRS, OBJS = ["red", "blue", "green"], ["cup", "café", "hat"]
HEADER = ("image", "attr", "obj", "split")
ROWS = [
    (f"{number:03}.png", attr, obj, split)
    for number, (attr, obj, split) in enumerate(product(ATTRS, OBJS, ("train", "train", "train", "val", "test")))
    if split != "train" or (attr, obj) != ("red", "hat")
]
CARD = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: data/train-*}
  - {split: validation, path: data/validation-*}
  - {split: test, path: data/test-*}
---
"""


def write_csv(path, rows=ROWS, header=HEADER):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def write_shards(folder):
    """Write `ROWS` as Parquet shards with a card, and return each image's bytes by name."""
    images = {row[0]: file_of(make_image(seed)) for seed, row in enumerate(ROWS)}
    features = {kind: {"names": names, "_type": "ClassLabel"} for kind, names in (("attr", ATTRS), ("obj", OBJS))}
    metadata = {"huggingface": json.dumps({"info": {"features": features | {"image": {"_type": "Image"}}}})}
    (folder / "data").mkdir(parents=True)
    (folder / "README.md").write_text(CARD)
    for split, count in (("train", 2), ("validation", 1), ("test", 1)):
        for shard in range(count):
            rows = [row for row in ROWS if split.startswith(row[3])][shard::count]
            columns = {
                "image": [{"bytes": images[row[0]], "path": row[0]} for row in rows],
                "attr": [ATTRS.index(row[1]) for row in rows],
                "obj": [OBJS.index(row[2]) for row in rows],
            }
            pq.write_table(
                pa.table(columns, metadata=metadata), folder / f"data/{split}-{shard:05}-of-{count:05}.parquet"
            )
    return images
