"""The benchmarks' own annotation files."""

import shutil

import numpy as np
import pytest

from tasks.datasets.checks import differing_counts
from tasks.datasets.formats import FORMATS, CelebaColumns, read_attributes, read_pair_lists, read_partition
from tasks.datasets.labels import SPLITS
from tasks.embeddings import Embeddings
from tasks.errors import InputError
from tasks.model.vector_scoring import evaluate_cell
from tasks.study.settings import Evaluation, Settings

OFFICIAL = {
    "mit-states": ((115, 245), [(30_338, 1_262, 0), (10_420, 300, 300), (12_995, 400, 400)], 12.95),
    "ut-zappos": ((16, 12), [(22_998, 83, 0), (3_214, 15, 15), (2_914, 18, 18)], 0.78),
}


@pytest.fixture
def splits(reference):
    return reference / "data" / "splits"


def load(kind, path):
    return FORMATS[kind](format=kind, path=path).load()


@pytest.mark.parametrize("name", OFFICIAL)
def test_the_official_splits(orch, splits, tmp_path, name):
    (tmp_path / name / "images").mkdir(parents=True)  # so that only the splits are wanted
    assert (
        orch("data", "get", name, "--to", tmp_path, "--archive", splits / "compositional_split_natural.tar.gz").status
        == 0
    )
    manifest, (shape, counts, information) = load("czsl", tmp_path / name), OFFICIAL[name]
    labels = manifest.labels
    assert (labels.shape, [labels.counts(split) for split in SPLITS]) == (shape, counts)
    assert not manifest.warnings and manifest.benchmark == name and differing_counts(manifest) is None

    vectors = np.random.default_rng(0).standard_normal((len(labels.pairs), 320), dtype=np.float32)
    settings, embeddings = (
        Settings(geometry="euclidean", weighting="uniform", whitening="none", base_point="weighted"),
        Embeddings(labels, vectors, "euclidean"),
    )
    (result,) = evaluate_cell(settings, [Evaluation("analysis")], embeddings, {})
    assert round(result.metrics["mi_obj_attr"], 2) == information

    shutil.rmtree(tmp_path / name / "compositional-split-natural")
    without_lists = load("czsl", tmp_path / name)
    assert without_lists.images == manifest.images and np.array_equal(without_lists.labels.pairs, labels.pairs)


def test_another_split_of_cgqa(splits):
    manifest = load("czsl", splits / "cgqa")
    attrs, objs, _ = manifest.labels.untrained()
    assert (len(manifest.images), manifest.labels.shape, len(attrs), len(objs)) == (39_298, (413, 674), 102, 170)
    assert "the published C-GQA 26,920 / 7,280 / 5,098" in differing_counts(manifest)


def test_a_regenerated_waterbirds(splits):
    manifest = load("waterbirds", splits / "waterbirds")
    assert np.bincount(manifest.labels.pairs_of("train")).tolist() == [3525, 54, 186, 1030]
    assert "cannot be compared" in differing_counts(manifest)


def test_the_heads_of_celeba(splits):
    first, second = (
        [entry[1:] for entry in read_attributes(file, CelebaColumns()).rows()]
        for file in (splits / "celeba").glob("list_attr*")
    )
    assert first == second and len(first) == 200
    assert (first[0], first[2], first[12]) == (
        ("000001.jpg", "female", "dark"),
        ("000003.jpg", "male", "dark"),
        ("000013.jpg", "male", "blond"),
    )
    for file in (splits / "celeba").glob("list_eval*"):
        assert read_partition(file).rows() == [(entry[0], "train") for entry in first]
    with pytest.raises(InputError, match=r"no test images \(200 train\)"):
        load("celeba", splits / "celeba")


@pytest.mark.parametrize(("name", "counts"), [("vaw-czsl", (15_785, 440, 541)), ("cgqa", (7_767, 413, 674))])
def test_real_pair_lists(splits, tmp_path, name, counts):
    for split in SPLITS:
        shutil.copy(splits / name / "all_pairs.txt", tmp_path / f"{split}_pairs.txt")
    pairs = read_pair_lists(tmp_path, {("a", "o")}, [])["train"]
    assert (len(pairs), *(len(set(names)) for names in zip(*pairs, strict=True))) == counts


def test_the_folders_of_clothing16k(splits, tmp_path):
    for name in (splits / "clothing16k" / "class_folders.txt").read_text().split():
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.jpg").touch()
    assert load("folders", tmp_path).labels.shape == (9, 8)


@pytest.mark.parametrize("kind", ["czsl", "table"])
def test_files_that_are_no_dataset_are_refused_by_name(splits, kind):
    for path in [*splits.rglob("*.txt"), *splits.rglob("*.csv*"), splits / "compositional_split_natural.tar.gz"]:
        with pytest.raises(InputError, match=path.name):
            load(kind, path)
