"""Embeddings that were saved with torch or safetensors."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tasks.encoders.precomputed import EmbeddingFile
from tasks.errors import InputError

NAMES = ["a/1.jpg", "a/2.jpg", "b/é.jpg"]
VECTORS = torch.arange(1.0, 13).reshape(3, 4)

WRITERS = {
    "czsl.t7": lambda path: torch.save({"features": VECTORS, "files": NAMES}, path),
    "old.t7": lambda path: torch.save(
        {"features": VECTORS, "files": NAMES}, path, _use_new_zipfile_serialization=False
    ),
    "numpy.pt": lambda path: torch.save({"embeddings": VECTORS.numpy(), "paths": np.array(NAMES)}, path),
    "gde.pt": lambda path: torch.save(
        {"image_ids": NAMES, "embeddings": VECTORS, "pairs": zip("ab", "cd", strict=False)}, path
    ),
    "half.pt": lambda path: torch.save(
        {"images": NAMES, "image_embeddings": VECTORS.bfloat16().requires_grad_()}, path
    ),
    "by-name.pth": lambda path: torch.save(
        {f"/scratch/{n}": v[None] for n, v in zip(NAMES, VECTORS, strict=True)}, path
    ),
    "listed.safetensors": lambda path: save_file({"features": VECTORS}, path, {"files": json.dumps(NAMES)}),
    "by-name.safetensors": lambda path: save_file(
        dict(zip(NAMES, map(torch.clone, VECTORS), strict=True)), path, {"format": "pt"}
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_layout_gives_the_same_vectors(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    assert np.array_equal(EmbeddingFile(path).images(NAMES[::-1]), VECTORS.flip(0))
    assert not EmbeddingFile(path).header()[0].has_text
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="damaged"):
        EmbeddingFile(path).images(NAMES)


def test_no_code_of_a_file_is_run(tmp_path):
    class Touches:
        def __reduce__(self):
            return shutil.copytree, (str(tmp_path), str(tmp_path / "ran"))

    torch.save({"features": VECTORS, "files": NAMES, "more": Touches()}, tmp_path / "f.pt")
    assert np.array_equal(EmbeddingFile(tmp_path / "f.pt").images(NAMES), VECTORS)
    for files in (Touches(), [Touches()] * 3):
        torch.save({"features": VECTORS, "files": files}, tmp_path / "f.pt")
        with pytest.raises(InputError, match="never loaded"):
            EmbeddingFile(tmp_path / "f.pt").header()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("stored", "words"),
    [
        (VECTORS, "which vector is which"),
        ({"features": VECTORS}, "It has: features"),
        ({"features": VECTORS, "ids": [0, 1, 2]}, "may count rows"),
        ({"features": VECTORS, "embeddings": VECTORS, "files": NAMES}, "could each be the vectors"),
        ({"a": VECTORS[0], "b": VECTORS[0, :2]}, "equally wide"),
    ],
)
def test_a_file_that_does_not_name_its_vectors(tmp_path, stored, words):
    torch.save(stored, tmp_path / "f.pt")
    with pytest.raises(InputError, match=words):
        EmbeddingFile(tmp_path / "f.pt").header()


def test_vectors_that_were_read_stay_as_they_are_when_their_file_is_overwritten(tmp_path):
    for name, vectors in (("mine.safetensors", VECTORS), ("other.safetensors", -VECTORS)):
        save_file({"features": vectors}, tmp_path / name, {"files": json.dumps(NAMES)})
    found = EmbeddingFile(tmp_path / "mine.safetensors").images(NAMES)
    with (tmp_path / "mine.safetensors").open("r+b") as file:
        file.write((tmp_path / "other.safetensors").read_bytes())
    np.testing.assert_array_equal(found, VECTORS)
