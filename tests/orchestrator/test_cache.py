import os

import numpy as np
import pytest

from orchestrator.cache.files import Check
from orchestrator.cache.store import Cache


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


def only_file(folder):
    (path,) = (path for path in folder.rglob("*") if path.is_file())
    return path


def damaged(content):
    """The content cut short, and with one bit flipped, at many places."""
    for place in range(0, len(content), 3):
        yield content[:place]
        yield content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :]


def test_a_damaged_shard_is_absent_or_still_right(cache, tmp_path):
    store, vectors = cache.embeddings("model", "images"), np.arange(6, dtype=np.float32).reshape(2, 3)
    store.add(["a", "b"], vectors)
    store.flush()
    path, lost = only_file(tmp_path), 0
    for content in damaged(path.read_bytes()):
        path.write_bytes(content)
        if store.present(["a", "b"]):
            np.testing.assert_array_equal(store.read(["b", "a", "b"]), vectors[[1, 0, 1]])
        else:
            lost += 1
    assert lost > 100


def test_the_later_vector_counts(cache):
    store = cache.embeddings("model", "images")
    for value in (1, 2):
        store.add(["a"], np.full((1, 2), value, np.float32))
        store.flush()
    assert store.read(["a"]).tolist() == [[2, 2]]


def test_a_file_that_changes_under_the_same_size_and_date_is_hashed_again(cache, tmp_path):
    path = tmp_path / "image"
    path.write_bytes(b"one")
    first, status = cache.file_digest(path), path.stat()
    (tmp_path / "new").write_bytes(b"two")
    os.utime(tmp_path / "new", ns=(status.st_atime_ns, status.st_mtime_ns))
    (tmp_path / "new").replace(path)
    assert cache.file_digest(path) != first


def test_a_located_file_is_read_only_with_the_content_that_was_hashed(tmp_path):
    (file := tmp_path / "a").write_bytes(b"first")
    (index := Cache(tmp_path / "cache").file_index(tmp_path)).examine(["a"], Check.NONE)
    located = index.locate("a")
    for content in (b"first", b"other", b"first, and more", b""):
        file.write_bytes(content)
        assert located.read() == (content if content == b"first" else None)
    file.unlink()
    assert located.read() is None
    os.mkfifo(file)  # opening it would block
    assert located.read() is None
