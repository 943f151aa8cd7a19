"""Hugging Face datasets give the rows that the `datasets` library gives."""

import io
from pathlib import Path

import datasets
import polars as pl
import pytest
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tasks.datasets.huggingface import HuggingFaceSpec
from tasks.datasets.labels import SPLIT_NAMES
from tasks.errors import InputError
from tests.support.layouts import rows_of
from tests.support.published import ATTRS, HEADER, OBJS, ROWS, write_csv, write_shards
from tests.support.synthetic import write_image


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # it would report each load to a server
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "library")


def ours(folder, **keys):
    return HuggingFaceSpec(format="huggingface", path=str(folder), **keys).load()


def plain(rows):
    return sorted((Path(image).name, attr, obj, split) for image, attr, obj, split in rows)


def theirs(loaded):
    def name(part, row, column):
        return part.features[column].int2str(row[column]) if isinstance(row[column], int) else row[column]

    rows = []
    for split, part in loaded.items():
        if isinstance(part.features["image"], datasets.Image):
            part = part.cast_column("image", datasets.Image(decode=False))
        for row in part:
            image = row["image"]["path"] if isinstance(row["image"], dict) else row["image"]
            rows.append((image, name(part, row, "attr"), name(part, row, "obj"), SPLIT_NAMES[split]))
    return plain(rows)


def write_tables(folder, rows=ROWS, **files):
    for split, file in files.items():
        write_csv(folder / file, [row[:3] for row in rows if row[3] == split], HEADER[:3])


def card(folder, text):
    (folder / "README.md").write_text(f"---\n{text}\n---\n# A dataset\n")


def subsets_in_folders(folder):
    write_tables(folder / "a", train="train.csv", test="test.csv")
    write_tables(folder / "b", ROWS[::2], train="train.csv", test="eval.csv")
    card(folder, "configs: [{config_name: a, data_dir: a, default: true}, {config_name: b, data_dir: b}]")
    return "b"


def globs(folder):
    write_tables(folder, train="x/deep/one.csv", val="x/two.csv", test="y/three.csv")
    write_tables(folder, ROWS[:20], test="y/deeper/not-matched.csv")
    files = "[{split: train, path: ['x/**/o*.csv', 'x/t[wx]o.csv']}, {split: test, path: 'y/*.csv'}]"
    card(folder, f"configs: [{{config_name: default, data_files: {files}}}]")


def class_names_in_the_card(folder):
    coded = [(name, ATTRS.index(attr), OBJS.index(obj), split) for name, attr, obj, split in ROWS]
    write_tables(folder, coded, train="train.csv", test="test.csv")
    named = (f"{{name: {n}, dtype: {{class_label: {{names: {own}}}}}}}" for n, own in (("attr", ATTRS), ("obj", OBJS)))
    card(folder, f"dataset_info: {{features: [{{name: image, dtype: string}}, {', '.join(named)}]}}")


def folders_of_images(folder):
    for split, name in (("train", "train"), ("val", "dev"), ("test", "test")):
        own = [row[:3] for row in ROWS if row[3] == split]
        write_csv(folder / name / "metadata.csv", own, ("file_name", "attr", "obj"))
        for seed, row in enumerate(own):
            write_image(folder / name / row[0], seed)


def shards(folder):
    write_shards(folder)


def shards_without_a_card(folder):
    write_shards(folder)
    (folder / "README.md").unlink()


@pytest.mark.parametrize(
    "write", [subsets_in_folders, globs, class_names_in_the_card, folders_of_images, shards, shards_without_a_card]
)
def test_a_layout_gives_the_librarys_rows(tmp_path, write):
    subset = write(folder := tmp_path / "set")
    assert plain(rows_of(ours(folder, subset=subset))) == theirs(datasets.load_dataset(str(folder), subset))


def test_what_save_to_disk_wrote(tmp_path):
    images = write_shards(tmp_path / "set")
    loaded = datasets.load_dataset(str(tmp_path / "set")).map(lambda _: {"vector": [0.5, 1.5], "raw": b"\xff"})
    loaded.save_to_disk(tmp_path / "saved", num_shards=dict.fromkeys(loaded, 2))
    found = ours(tmp_path / "saved")
    assert plain(rows_of(found)) == plain(ROWS)
    found.packed.unpack(tmp_path / "out")
    assert [(tmp_path / "out" / file).read_bytes() for file in found.files] == [images[name] for name in found.images]


@pytest.mark.parametrize(
    ("text", "subset", "message"),
    [
        ("license: mit", "b", "no subset 'b'"),
        ("configs: [{config_name: a}, {config_name: b}]", None, "`subset` must name one"),
        ("configs: [{config_name: a, skiprows: 1}]", None, "cannot follow its key `skiprows`"),
        ("configs: [{config_name: a, data_files: 'http://127.0.0.1:9/a.csv'}]", None, "outside the dataset"),
        ("configs: [{config_name: a, data_dir: ../other}]", None, "outside the dataset"),
        ("configs: [", None, "cannot read its `configs`"),
    ],
)
def test_a_card_that_cannot_be_followed(tmp_path, text, subset, message):
    write_tables(tmp_path, train="train.csv", test="test.csv")
    card(tmp_path, text)
    with pytest.raises(InputError, match=message):
        ours(tmp_path, subset=subset)


def test_a_split_of_another_name_must_be_placed(tmp_path):
    write_tables(tmp_path, train="a.csv", val="b.csv", test="c.csv")
    files = "[{split: train, path: a.csv}, {split: extra, path: b.csv}, {split: test, path: c.csv}]"
    card(tmp_path, f"configs: [{{config_name: default, data_files: {files}}}]")
    with pytest.raises(InputError, match=r"splits: \{extra: test\}"):
        ours(tmp_path)
    assert plain(rows_of(ours(tmp_path, splits={"extra": "val"}))) == plain(ROWS)


def test_a_shard_that_was_uploaded_twice_is_named(tmp_path):
    write_shards(tmp_path)
    (tmp_path / "data/test-00000-of-00001-ab.parquet").write_bytes(next(tmp_path.glob("data/test-*")).read_bytes())
    with pytest.raises(InputError, match=r"(?s)Remove the stale.*00001-ab\.parquet"):
        ours(tmp_path)


CLASS_NAMES = st.lists(st.sampled_from([*"0123", "10", "red", "NA", "é b"]), min_size=3, max_size=3, unique=True)


@settings(max_examples=9, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(attrs=CLASS_NAMES, objs=CLASS_NAMES, kind=st.sampled_from(["parquet", "csv", "saved"]))
@example(attrs=list("123"), objs=list("210"), kind="parquet")
@example(attrs=list("123"), objs=list("210"), kind="csv")
@example(attrs=list("123"), objs=list("210"), kind="saved")
@pytest.mark.slow
def test_classes_of_any_names_are_named_as_the_library_names_them(tmp_path_factory, attrs, objs, kind):
    folder, classes = tmp_path_factory.mktemp("set"), {"attr": attrs, "obj": objs}
    features = datasets.Features(
        {"image": datasets.Value("string")} | {name: datasets.ClassLabel(names=own) for name, own in classes.items()}
    )
    parts = datasets.DatasetDict()
    for split in ("train", "test"):
        rows = [{"image": n, "attr": ATTRS.index(a), "obj": OBJS.index(o)} for n, a, o, own in ROWS if own == split]
        parts[split] = datasets.Dataset.from_list(rows, features)
    if kind == "saved":
        parts.save_to_disk(folder)
    else:
        for split, part in parts.items():
            getattr(part, f"to_{kind}")(folder / f"{split}.{kind}")
        card(folder, yaml.safe_dump({"dataset_info": {"features": features._to_yaml_list()}}))
    loaded = datasets.load_from_disk(folder) if kind == "saved" else datasets.load_dataset(str(folder))
    assert plain(rows_of(ours(folder))) == theirs(loaded) == theirs(parts)


def test_a_table_on_the_hub_brings_the_images_that_it_points_to(hub_server, tmp_path):
    for split in ("train", "test"):
        rows = [(f"photos/{name}", attr, obj) for name, attr, obj, own in ROWS if own == split]
        pl.DataFrame(rows, HEADER[:3], orient="row").write_parquet(file := io.BytesIO())
        hub_server.files |= {f"{split}.parquet": file.getvalue()} | {row[0]: row[0].encode() for row in rows}
    files = "[{split: train, path: train.parquet}, {split: test, path: test.parquet}]"
    hub_server.files["README.md"] = f"---\nconfigs: [{{config_name: default, data_files: {files}}}]\n---\n".encode()
    (spec := HuggingFaceSpec(format="huggingface", name="lab/open")).download()
    found = spec.load()
    assert [(found.source / file).read_text() for file in found.files] == found.images and len(found.images) == 33
