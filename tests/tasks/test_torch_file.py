"""The reader of torch files gives what torch gives, without importing anything that a file names."""

import collections
import contextlib
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays_of

from tasks.checkpoints.torch_file import Ignored, StoredTensor, UnreadableError, read_saved

DTYPES = [
    torch.float64,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.int64,
    torch.int16,
    torch.uint8,
    torch.bool,
]


@st.composite
def views(draw):
    """A tensor that may be empty, a single number, transposed, or a part of a larger storage."""
    shape = draw(st.lists(st.integers(0, 4), max_size=3))
    whole = 9 * torch.rand(shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 99))))
    tensor = whole.to(draw(st.sampled_from(DTYPES))).permute(draw(st.permutations(range(len(shape)))))
    return tensor[draw(st.integers(0, 2)) :: draw(st.integers(1, 2))] if shape else tensor


@given(st.lists(views(), max_size=4), st.booleans(), st.sampled_from([2, 4]))
def test_tensors_come_back_as_they_were_saved(tmp_path_factory, tensors, zipped, protocol):
    path = tmp_path_factory.mktemp("torch") / "file"
    torch.save([*tensors, *tensors[:1]], path, _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
    for stored, tensor in zip(read_saved(path).content, [*tensors, *tensors[:1]], strict=True):
        assert stored.shape == tensor.shape
        torch.testing.assert_close(stored.load(), tensor, rtol=0, atol=0)


def test_arrays_mappings_and_newer_dtypes_come_back_too(tmp_path):
    arrays = [np.arange(6.0).reshape(2, 3).T, np.arange(3, dtype=">i4"), np.array(["é", "ab"]), np.array([True])]
    noted = torch.ones(2)
    noted.note = "an attribute"
    tensors = [noted, torch.ones(3).to(torch.float8_e4m3fn), torch.nn.Parameter(torch.ones(1)), torch.tensor([1j])]
    plain = [np.str_("a"), np.float32(0.5), collections.defaultdict(list, a=[1]), b"\xff"]
    torch.save([arrays, tensors, plain, np.array(["a", "bc"], object)], tmp_path / "file")
    found = read_saved(tmp_path / "file").content
    assert [each.tolist() for each in found[0]] == [each.tolist() for each in arrays]
    assert [(each.load().dtype, each.load().tolist()) for each in found[1]] == [(t.dtype, t.tolist()) for t in tensors]
    assert found[2] == ["a", 0.5, {"a": [1]}, b"\xff"] and found[3].tolist() == ["a", "bc"]


@given(
    arrays_of.arrays(
        st.sampled_from(["<f4", ">f8", "<i2", "?", "<c8", "S3", "<U2"]), arrays_of.array_shapes(min_dims=0, min_side=0)
    ),
    st.booleans(),
    st.integers(2, 5),
    st.data(),
)
def test_arrays_come_back_as_they_were_saved(tmp_path_factory, array, zipped, protocol, data):
    path, array = (
        tmp_path_factory.mktemp("torch") / "file",
        array.transpose(data.draw(st.permutations(range(array.ndim)))),
    )
    torch.save([array, torch.ones(1)], path, _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
    found = read_saved(path).content[0]
    assert found.dtype.kind == array.dtype.kind
    np.testing.assert_array_equal(found, array.astype(found.dtype), strict=True)


def test_a_tensor_whose_stored_numbers_are_not_its_values_is_no_tensor(tmp_path):
    odd = [torch.eye(2).to_sparse(), torch.tensor([1j]).conj(), torch.ones(1)._neg_view()]
    torch.save(odd, tmp_path / "file")
    assert all(isinstance(each, Ignored) for each in read_saved(tmp_path / "file").content)


def test_a_file_that_was_zipped_again_with_compression(tmp_path):
    torch.save(torch.arange(100), tmp_path / "file")
    with zipfile.ZipFile(tmp_path / "file") as old, zipfile.ZipFile(tmp_path / "new", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert read_saved(tmp_path / "new").content.load().tolist() == list(range(100))


@given(st.booleans(), st.data())
def test_a_damaged_file_is_read_or_refused_and_a_short_one_is_refused(tmp_path_factory, zipped, data):
    path = tmp_path_factory.mktemp("torch") / "file"
    torch.save({"weight": torch.ones(40)}, path, _use_new_zipfile_serialization=zipped)
    content = path.read_bytes()
    place = data.draw(st.integers(0, len(content) - 1))
    path.write_bytes(content[:place] + data.draw(st.binary(min_size=1, max_size=1)) + content[place + 1 :])
    with contextlib.suppress(UnreadableError):
        read_saved(path)
    path.write_bytes(content[:place])
    with pytest.raises(UnreadableError):
        read_saved(path)


def test_shapes_are_read_without_torch_and_no_named_module_is_imported(tmp_path):
    torch.save({"weight": torch.ones(2, 3)}, tmp_path / "file")
    (tmp_path / "named").write_bytes(pickle.dumps(zipfile.Path).replace(b"zipfile", b"smtplib"))
    assert isinstance(read_saved(tmp_path / "file").content["weight"], StoredTensor)
    script = (
        "import sys, pathlib; from tasks.checkpoints.torch_file import read_saved\n"
        "read_saved(pathlib.Path(sys.argv[1], 'named'))\n"
        "weight = read_saved(pathlib.Path(sys.argv[1], 'file')).content['weight']\n"
        "print(weight.shape, {'torch', 'smtplib'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "(2, 3) set()\n"
