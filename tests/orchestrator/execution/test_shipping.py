from orchestrator.execution.weight_transfer import WeightReceiver, WeightSender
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
