from orchestrator.execution.shipping import Delivery, Parcel
from tasks.encoders.base import Traits, Weights


def test_a_workers_copy_counts_by_its_content(tmp_path):
    (file := tmp_path / "weights").write_bytes(b"12345")
    weights = Weights({}, "", Traits("euclidean", has_text=False), {"a/weights": file})
    delivery = Delivery((parcel := Parcel.of(weights)).digests())
    assert not delivery.is_whole()
    for piece in parcel.chunks():
        delivery.receive(*piece)
    (copy,) = delivery.complete(weights).files.values()
    assert copy != file and copy.read_bytes() == b"12345"

    file.touch()
    assert Delivery(Parcel.of(weights).digests()).is_whole()
    copy.write_bytes(bytes(5))
    assert not Delivery(Parcel.of(weights).digests()).is_whole()
