"""An actor's reading of the images that the driver has hashed."""

import threading

from orchestrator.cache.files import HashedFile
from orchestrator.cache.keys import digest_bytes
from orchestrator.execution import image_transfer
from orchestrator.execution.image_transfer import NotShared, read_files


def test_files_keep_their_order_and_a_disk_that_hangs_counts_as_not_shared(tmp_path, monkeypatch):
    contents = [b"image %d" % number for number in range(300)]
    files = [HashedFile(str(tmp_path / str(n)), len(own), digest_bytes(own)) for n, own in enumerate(contents)]
    for number, content in enumerate(contents):
        (tmp_path / str(number)).write_bytes(content)
    assert read_files([b"drawn", *files]) == [b"drawn", *contents]

    released = threading.Event()
    monkeypatch.setattr(HashedFile, "read", lambda file: released.wait())
    monkeypatch.setattr(image_transfer, "_READING_SECONDS", 0.01)
    try:
        assert read_files(files) == NotShared(files[0].path)
    finally:
        released.set()
