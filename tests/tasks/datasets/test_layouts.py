import argparse

import pytest
import torch

from tasks.datasets.formats import FORMATS, METADATA
from tasks.errors import InputError
from tests.support.layouts import VOCABULARIES, rows_of, write_celeba, write_czsl, write_waterbirds


def load(kind, path, **keys):
    return FORMATS[kind](format=kind, path=path, **keys).load()


def assert_read(manifest, rows):
    assert rows_of(manifest) == rows and not manifest.warnings
    for name, file in zip(manifest.images, manifest.files, strict=True):
        assert (manifest.source / file).is_file() and file.endswith(name.rpartition("/")[2])


@pytest.mark.parametrize("lists", [True, False])
@pytest.mark.parametrize(
    ("name", "raw"), [*((n, False) for n in VOCABULARIES), ("mit-states", True), ("ut-zappos", True)]
)
def test_the_common_layout(tmp_path, name, raw, lists):
    rows = write_czsl(tmp_path / name, name, raw=raw, lists=lists)
    assert_read(load("czsl", tmp_path / name), rows)
    assert_read(load("czsl", tmp_path / name / METADATA), rows)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("mit-states", "mit-states/release_dataset", "release_dataset"),
        ("mit-states", "mit-states/release_dataset/images", "mit-states/images"),
        ("mit-states", "mit-states/release_dataset/images/old car", "mit-states/images/old_car"),
        ("ut-zappos", "ut-zappos", "ut-zap50k"),
        ("ut-zappos", "ut-zappos/ut-zap50k-images", "ut-zappos/_images"),
        ("clothing16k", "clothing16k", "Clothing/clothing"),
    ],
)
def test_folders_as_downloads_and_scripts_leave_them(tmp_path, name, old, new):
    rows = write_czsl(tmp_path / name, name, raw=True)
    (tmp_path / new).parent.mkdir(exist_ok=True)
    (tmp_path / old).rename(tmp_path / new)
    assert_read(load("czsl", tmp_path / name), rows)


def test_lists_give_the_vocabulary_and_never_the_split(tmp_path):
    rows, lists = write_czsl(tmp_path, "vaw-czsl"), tmp_path / "compositional-split-natural"
    train = (lists / "train_pairs.txt").read_text().replace("_", " ")
    (lists / "train_pairs.txt").write_bytes(f"{train}rare+orange\n\n".replace("\n", "\r\n").encode("utf-8-sig"))
    (lists / "test_pairs.txt").write_text((lists / "test_pairs.txt").read_text().replace("orange+teddy_bear\n", ""))
    manifest = load("czsl", tmp_path)
    assert rows_of(manifest) == [row for row in rows if row[1:3] != ("orange", "teddy_bear")]
    assert manifest.labels.untrained()[0] == ["rare"]
    assert "2 records left out" in manifest.warnings[0] and "1 pair with no training image" in manifest.warnings[1]


RECORD = {"image": "1.jpg", "attr": "a", "obj": "o", "set": "train"}


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: (path.parent / "images").mkdir(), "download of its own.*orch data get mit-states"),
        (lambda path: (path.parent / "train_part1.json").touch(), "VAW itself"),
        (lambda path: path.write_text("<!DOCTYPE html>"), "web page"),
        (lambda path: path.write_bytes(b"\x80\x02]q"), "cut off"),
        (lambda path: torch.save([argparse.Namespace()], path), "record 1: expected text"),
        (lambda path: torch.save([RECORD, {"image": "2.jpg"}], path), "record 2: expected text"),
        (lambda path: torch.save([RECORD, RECORD | {"set": "extra"}], path), "record 2: unknown split 'extra'"),
        (lambda path: torch.save([RECORD, RECORD | {"set": "test"}], path), "one split only"),
        (lambda path: torch.save([dict(list(RECORD.items())[:3])], path), "split of 2018.*orch data get"),
        (lambda path: path.parent.rmdir(), "no such folder.*orch data get mit-states"),
    ],
)
def test_what_goes_wrong_with_the_common_layout(tmp_path, write, message):
    (root := tmp_path / "mit-states").mkdir()
    write(root / METADATA)
    with pytest.raises(InputError, match=message):
        load("czsl", root)


@pytest.mark.parametrize("moved", [False, True])
def test_waterbirds(tmp_path, moved):
    rows = write_waterbirds(tmp_path, moved=moved)
    assert_read(load("waterbirds", tmp_path), rows)


@pytest.mark.parametrize("kind", ["official", "kaggle", "moved"])
def test_celeba(tmp_path, kind):
    rows = write_celeba(tmp_path / "celebA", kind)
    assert_read(load("celeba", tmp_path / "celeba"), rows)


def test_a_reorganised_copy_without_its_own_lists(tmp_path):
    rows = [(f"{attr}_{obj}/{name}", attr, obj, split) for name, attr, obj, split in write_celeba(tmp_path, "moved")]
    (tmp_path / "list_attr_celeba.csv").unlink()
    records = [(image, attr, obj.replace("blond", "blonde"), split) for image, attr, obj, split in rows]
    torch.save([dict(zip(RECORD, record, strict=True)) for record in records], tmp_path / METADATA)
    assert_read(load("celeba", tmp_path), rows)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("Anno/list_attr_celeba.txt", lambda text: "<html>Quota exceeded", "web page"),
        ("Anno/list_attr_celeba.txt", lambda text: text[:-4], "line 18.*cut off"),
        ("Anno/list_attr_celeba.txt", lambda text: text.replace("Male", "Sex"), "no column 'Male'"),
        (
            "Eval/list_eval_partition.txt",
            lambda text: text.replace(" 2", " 3"),
            "line 4: `partition` must be one of 0, 1, 2",
        ),
    ],
)
def test_damaged_lists_of_celeba(tmp_path, name, change, message):
    write_celeba(tmp_path, "official")
    (tmp_path / name).write_text(change((tmp_path / name).read_text()))
    with pytest.raises(InputError, match=message):
        load("celeba", tmp_path)


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.mark.parametrize("pattern", ["{}_{}", "{} {}", "{}/{}", "images/{}+{}", "photos/all/{}/{}"])
def test_folders(tmp_path, pattern):
    pairs = [(attr, obj) for attr in ("dry", "wet") for obj in ("cat", "dog")]
    names = [f"{pattern.format(*pair)}/{n}.JPG" for pair in pairs for n in range(5)]
    touch(tmp_path, *names, "README.md", ".DS_Store", "__MACOSX/a/._1.jpg", names[0] + ".xmp")
    manifest = load("folders", tmp_path)
    assert [row[:3] for row in rows_of(manifest)] == [(name, *pairs[n // 5]) for n, name in enumerate(names)]
    assert "1 file ignored" in manifest.warnings[0] and "holds 1 of 4 pairs out" in manifest.split_notes[0]


def test_folders_with_a_split_of_their_own(tmp_path):
    touch(tmp_path, "Train/light blue_t shirt/1.png", "test/red_hat/1.png")
    assert_read(
        load("folders", tmp_path),
        [
            ("Train/light blue_t shirt/1.png", "light blue", "t shirt", "train"),
            ("test/red_hat/1.png", "red", "hat", "test"),
        ],
    )
    with pytest.raises(InputError, match="`seed` does nothing"):
        load("folders", tmp_path, seed=1)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["red_teddy_bear/1.png", "red_hat/1.png"], "unclear.*red_teddy_bear"),
        (["light blue_hat/1.png", "red teddy_bear/1.png"], "unclear.*`separator`"),
        (["red_hat/1.png", "blue/hat/1.png"], "must all lie in"),
        (["train/red_hat/1.png", "test/red_car/1.png", "eval/red_car/1.png"], "name no split.*eval"),
        (["1.png"], "no images lie in its subfolders"),
    ],
)
def test_ambiguous_folders(tmp_path, names, message):
    touch(tmp_path, *names)
    with pytest.raises(InputError, match=f"(?s){message}"):
        load("folders", tmp_path)


@pytest.mark.parametrize("kind", ["official", "kaggle"])
def test_celeba_with_another_target_and_attribute(tmp_path, kind):
    rows = write_celeba(tmp_path, kind)
    manifest = load("celeba", tmp_path, columns={"attr": "blond_hair", "obj": "Bald"})
    assert rows_of(manifest) == [(name, hair, "not bald", split) for name, _, hair, split in rows]
    assert manifest.benchmark is None and manifest.accepts_leaks
    with pytest.raises(InputError, match="Did you mean 'Young'"):
        load("celeba", tmp_path, columns={"obj": "Yong"})
