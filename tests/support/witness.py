"""A plug-in encoder that says where it runs, and can be held in mid-batch. Tests copy this file beside a sweep."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np


class Witness:
    """In the folder `notes`, it writes `<pid>.json` at its first batch after the four that loading
    tries, and waits there while `hold` exists. While `ration` exists, it waits once the cache beside has any vector.
    """

    preprocess = {"resize": 4, "crop": 4}  # noqa: RUF012

    def __init__(self, device, gains, notes="", seconds=0):
        self.gains, self.notes, self.seconds, self.batches = np.loadtxt(gains), Path(notes), seconds, 0

    def encode_images(self, pixels):
        self.batches += 1
        if self.batches == 5 and self.notes.name:
            node = sys.modules["ray"].get_runtime_context().get_node_id() if "ray" in sys.modules else None
            about = {"node": node, "gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}
            (part := self.notes / f"{os.getpid()}.part").write_text(json.dumps(about | {"pid": os.getpid()}))
            part.rename(part.with_suffix(".json"))
            while (self.notes / "hold").exists():
                time.sleep(0.05)
        while (self.notes / "ration").exists() and any(self.notes.parent.glob("cache/v1/embeddings/**/*.npz")):
            time.sleep(0.05)
        time.sleep(self.seconds * len(pixels))
        return pixels.flatten(1).cpu().numpy() * self.gains
