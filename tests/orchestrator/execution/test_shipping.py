"""Getting weights and images to a worker."""

import threading
from dataclasses import replace

from orchestrator.cache.files import HashedFile
from orchestrator.cache.keys import digest_bytes
from orchestrator.execution.workers import EncoderActor, file_stamps
from tasks.encoders.base import Traits, Weights


def test_a_workers_copy_counts_by_its_content(tmp_path):
    (file := tmp_path / "weights").write_bytes(b"12345")
    weights = Weights({}, "", Traits("euclidean", has_text=False), {"a/weights": file})
    weights, actor = replace(weights, digests={"a/weights": digest_bytes(b"12345")}), EncoderActor()
    assert actor.find_files(weights, file_stamps(weights)) == (weights, [])

    elsewhere = {"a/weights": (5, 0)}  # the driver's file is not the one that this machine has at that path
    copied, lacking = actor.find_files(weights, elsewhere)
    (copy,) = copied.files.values()
    assert lacking == ["a/weights"] and copy != file
    for chunk in (b"123", b"45", b""):
        assert not copy.exists()
        actor.receive(copy, chunk)
    assert copy.read_bytes() == b"12345" and actor.find_files(weights, elsewhere) == (copied, [])
    copy.write_bytes(bytes(5))
    assert actor.find_files(weights, elsewhere) == (copied, ["a/weights"])


def test_files_keep_their_order_and_a_disk_that_hangs_counts_as_not_shared(tmp_path, monkeypatch):
    from orchestrator.execution import workers

    contents = [b"image %d" % number for number in range(300)]
    files = [HashedFile(str(tmp_path / str(n)), len(own), digest_bytes(own)) for n, own in enumerate(contents)]
    for number, content in enumerate(contents):
        (tmp_path / str(number)).write_bytes(content)
    assert workers._read([b"drawn", *files]) == ([b"drawn", *contents], None)
    released = threading.Event()
    monkeypatch.setattr(HashedFile, "read", lambda file: released.wait())
    monkeypatch.setattr(workers, "_READING_SECONDS", 0.01)
    try:
        assert workers._read(files) == ([], files[0].path)
    finally:
        released.set()
