"""`orch data get` against a local server, and `orch data check`."""

import hashlib
import io
import random
import tarfile
import zipfile
from dataclasses import replace

import pytest

from orchestrator.commands.data_get import ORIGINS
from tasks import download
from tests.support.layouts import write_czsl
from tests.support.synthetic import write_sweep

FILES = {"birds/metadata.csv": b"labels", "birds/001/a.jpg": random.Random(0).randbytes(50_000)}


def tar_of(files, link=None):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
        if link:
            member = tarfile.TarInfo("birds/link")
            member.type, member.linkname = tarfile.SYMTYPE, link
            archive.addfile(member)
    return buffer.getvalue()


def zip_of(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def flipped(content):
    return content[:9000] + bytes([content[9000] ^ 1]) + content[9001:]


@pytest.fixture
def get(orch, server, monkeypatch):
    """Run `orch data get waterbirds`, which the local server offers as `content`."""

    def run(content, *options, sha256=None):
        server.files["/birds"] = content
        archive = replace(ORIGINS["waterbirds"].archives[0], url=f"{server.url}/birds", sha256=sha256)
        monkeypatch.setitem(ORIGINS, "waterbirds", replace(ORIGINS["waterbirds"], archives=(archive,)))
        return orch("data", "get", "waterbirds", *options)

    monkeypatch.setattr(download, "_PAUSE_SECONDS", 0)
    return run


def unpacked(tmp_path):
    folder = tmp_path / "data" / "waterbirds"
    files = {str(path.relative_to(folder)): path for path in tmp_path.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in files.items() if not name.endswith((".lock", ".part"))}


@pytest.mark.parametrize("pack", [tar_of, zip_of])
def test_a_download_is_verified_unpacked_and_not_repeated(get, server, tmp_path, pack):
    done = get(content := pack(FILES), sha256=hashlib.sha256(content).hexdigest())
    assert done.status == 0 and "1/1 MB" in done.out and unpacked(tmp_path) == FILES
    assert get(content).status == 0 and len(server.requests) == 1


@pytest.mark.parametrize("ranges", [True, False])
def test_a_download_that_is_cut_short_is_resumed(get, server, tmp_path, ranges):
    server.cut_at, server.ranges = 20_000, ranges
    done = get(content := tar_of(FILES))
    assert done.status == 1 and "20,000 bytes so far are kept" in done.err and not unpacked(tmp_path)
    server.cut_at = None
    assert get(content).status == 0 and unpacked(tmp_path) == FILES
    assert server.requests[-1] == ("/birds", "bytes=20000-")


def test_a_part_of_another_file_is_given_up(get, server, tmp_path):
    server.cut_at = 20_000
    get(flipped(content := tar_of(FILES)))
    server.cut_at = None
    assert get(content).status == 0 and unpacked(tmp_path) == FILES


@pytest.mark.parametrize(
    ("content", "sha256", "message"),
    [
        (tar_of(FILES), "0" * 64, "wrong checksum"),
        (b"\n<!DOCTYPE html><title>Quota exceeded</title>", None, "web page"),
        (b"", None, "is empty"),
        (None, None, "404"),
        (flipped(tar_of(FILES)), None, "damaged"),
        (flipped(zip_of(FILES)), None, "damaged"),
        (zip_of({"other.txt": b""}), None, "holds nothing like"),
        (tar_of(FILES | {"birds/../../escaped": b""}), None, "outside the folder"),
        (zip_of(FILES | {"../escaped": b""}), None, "outside the folder"),
        (zip_of(FILES | {"..\\escaped": b""}), None, "outside the folder"),
        (tar_of(FILES, link=".."), None, "holds a link"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_download_leaves_nothing(get, tmp_path, content, sha256, message):
    done = get(content, sha256=sha256)
    assert done.status == 1 and message in done.err and not unpacked(tmp_path)


def test_a_local_archive(get, server, tmp_path):
    (path := tmp_path / "mine.tgz").write_bytes(tar_of(FILES | {str(tmp_path / "escaped"): b""}))
    assert get(None, "--archive", path).status == 2 and not (tmp_path / "escaped").exists()
    path.write_bytes(tar_of(FILES))
    assert get(None, "--archive", path).status == 0 and not server.requests
    path.unlink()  # it is still there
    assert unpacked(tmp_path) == FILES


def test_instructions_where_there_is_no_link(orch, monkeypatch, tmp_path):
    monkeypatch.setenv("ORCH_DATA", str(tmp_path / "sets"))
    assert f"{tmp_path}/sets/vaw-czsl/images/" in orch("data", "get", "VAW").succeeded().out
    assert "Did you mean 'celeba'" in orch("data", "get", "celba").refused().err


def test_check(orch, tmp_path, tiny_meru):
    rows = write_czsl(tmp_path / "ut-zappos", "ut-zappos")
    datasets = {"shoes": {"format": "czsl", "path": "ut-zappos"}, "[gone]": {"format": "celeba", "path": "celeba"}}
    sweep = write_sweep(tmp_path, models={"m": tiny_meru}, datasets=datasets)
    done = orch("data", "check", sweep, "--only", "dataset=shoes")
    assert done.status == 0 and "12 (22,998)" in done.out and "All 30 images" in done.out

    (tmp_path / "ut-zappos" / "images" / rows[0][0]).unlink()
    with (tmp_path / "ut-zappos/compositional-split-natural/val_pairs.txt").open("a") as file:
        file.write("Wool Sandals\n")
    done = orch("data", "check", sweep)
    assert done.status == 2 and "2 datasets cannot be used: shoes, [gone]" in done.err
    assert all(part in done.out for part in (f"{rows[0][0]} is missing", "attribute Wool", "orch data get celeba"))


def test_the_tutorials_drawings_are_the_dataset_shapes_and_replace_no_file(orch, tmp_path):
    from tasks.datasets.shapes import ShapesSpec

    manifest = ShapesSpec(format="shapes").read()
    (kept := tmp_path / "shapes" / manifest.images[0]).parent.mkdir(parents=True)
    kept.write_bytes(b"mine")
    assert "shapes/labels.csv" in orch("data", "get", "shapes", "--to", ".").succeeded().out
    rows = [line.split(",") for line in (tmp_path / "shapes/labels.csv").read_text().splitlines()[1:]]
    assert [row[0] for row in rows] == manifest.images and all(
        row[0].startswith("{3}/{1}/{2}/".format(*row)) for row in rows
    )
    assert (tmp_path / "shapes" / rows[-1][0]).read_bytes() == manifest.source.read(rows[-1][0])
    assert kept.read_bytes() == b"mine" and len(list(tmp_path.glob("shapes/new/*.png"))) == 8
    assert "no archive" in orch("data", "get", "shapes", "--archive", kept).refused().err
