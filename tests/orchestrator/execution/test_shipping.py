"""Getting weights and images to a worker."""

import threading

from orchestrator.cache.files import HashedFile
from orchestrator.cache.keys import digest_bytes
from orchestrator.execution.workers import WeightReceiver, WeightSender
from tasks.encoders.base import Traits, Weights


def test_a_workers_copy_counts_by_its_content(tmp_path):
    (file := tmp_path / "weights").write_bytes(b"12345")
    weights = Weights({}, "", Traits("euclidean", has_text=False), {"a/weights": file})
    receiver = WeightReceiver((sender := WeightSender.of(weights)).digests())
    assert not receiver.is_whole()
    for piece in sender.chunks():
        receiver.receive(*piece)
    (copy,) = receiver.complete(weights).files.values()
    assert copy != file and copy.read_bytes() == b"12345"

    file.touch()
    assert WeightReceiver(WeightSender.of(weights).digests()).is_whole()
    copy.write_bytes(bytes(5))
    assert not WeightReceiver(WeightSender.of(weights).digests()).is_whole()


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
