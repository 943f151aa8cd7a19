"""Labelling from Python, and abstaining."""

import io
import json

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from orchestrator import InputError, Labeller
from tasks.model.probabilities import Familiarity
from tests.support.study import write_study
from tests.support.synthetic import make_embeddings, make_labels, write_sweep


def test_two_lines_label_image_files_as_the_command_does(orch, tmp_path, monkeypatch):
    from orchestrator.execution import new_images

    write_study(tmp_path, concepts=3, experiments={"main": {"methods": "gls_pair"}})
    orch("fit", "sweep.yaml").succeeded()
    expected = pl.read_csv(
        io.StringIO(orch("predict", "model.safetensors", "images", "--format", "csv").succeeded().out)
    )
    loads, load = [], new_images.LocalEncoders
    monkeypatch.setattr(new_images, "LocalEncoders", lambda *arguments: loads.append(1) or load(*arguments))
    labeller = Labeller("model.safetensors", cache="empty")
    assert labeller.predict(["images/1.png", tmp_path / "images/0.png"])["image"][0] == "images/1.png"
    assert_frame_equal(labeller.predict("images", top=3), expected, abs_tol=1e-4)
    assert loads == [1] and labeller.predict([]).columns == expected.columns
    for images, message in ((["images/0.png", "gone.png"], "gone.png is missing"), ([np.ones(3)], "paths of images")):
        with pytest.raises(InputError, match=message):
            labeller.predict(images)


def test_abstaining_in_every_format(orch, tmp_path, stored):
    orch("fit", write_sweep(tmp_path, experiments={"main": {"methods": "gls_pair"}})).succeeded()
    plain = Labeller("model.safetensors").predict("mine.npz")
    found = Labeller("model.safetensors").predict("mine.npz", min_probability=0.5)
    assert found["abstained"].to_list() == ["unsure" if share < 0.5 else None for share in plain["probability"]]
    assert 0 < found["attr"].null_count() == found["abstained"].count() < len(found)
    options = ("predict", "model.safetensors", "mine.npz", "--min-probability", 0.5, "--abstain-unfamiliar")
    rows = [json.loads(line) for line in orch(*options, "--format", "jsonl").succeeded().out.splitlines()]
    assert all(bool(row["abstained"]) != bool(row["predictions"]) for row in rows)
    for form in ("csv", "table"):
        assert orch(*options, "--format", form).succeeded().out.count("unsure") == str(rows).count("unsure")
    assert "from 0 to 1" in orch(*options[:4], "nan").refused().err


def test_unseen_pairs_are_familiar_and_other_things_are_not():
    labels = make_labels(attrs=8, objs=8, most=20)
    vectors = make_embeddings(labels, width=128)[0].vectors
    familiarity = Familiarity.fit(vectors[labels.rows("train")], labels.pairs_of("train"))
    is_unseen = ~labels.mask("train").ravel()[labels.pairs]
    others = vectors.mean(axis=0) + np.random.default_rng(1).normal(0, vectors.std(axis=0), (200, 128))
    assert familiarity.is_unfamiliar(vectors[is_unseen]).mean() < 0.15
    assert familiarity.is_unfamiliar(others.astype(np.float32)).mean() > 0.8  # they lie amid the training images
    assert Familiarity.fit(vectors[:5], np.zeros(5, np.int64)) is None


@pytest.mark.parametrize("seed", range(3))
def test_an_unrelated_image_is_unfamiliar_however_varied_each_pair_is(seed):
    random = np.random.default_rng(seed)
    kinds, pairs = random.normal(size=(41, 256)), np.arange(1200) % 4

    def images(of_kinds):
        return (kinds[of_kinds] + random.normal(0, 0.5, (len(of_kinds), 256))).astype(np.float32)

    familiarity = Familiarity.fit(training := images(random.integers(0, 40, 1200)), pairs)
    assert familiarity.is_unfamiliar(images(np.arange(400) % 40)).mean() < 0.1
    assert familiarity.is_unfamiliar(images(np.full(100, 40))).all()
    cosines = familiarity.pairs.float().numpy() @ training.T / np.linalg.norm(training, axis=1)
    assert cosines.max() < 0.99  # no training image's own vector is kept


@pytest.mark.slow
@pytest.mark.parametrize("model", ["clip-l", "dinov2-l"])
def test_shoes_are_unfamiliar_to_a_fit_on_birds(reference, model):
    birds, shoes = (np.load(reference / f"data/benchmarks/{name}/{model}.npz") for name in ("waterbirds", "ut-zappos"))
    table = pl.read_csv(reference / "data/benchmarks/waterbirds/metadata.csv").sort("img_filename")
    vectors = birds["image_embeddings"][birds["images"].argsort()].astype(np.float32)
    pairs, is_trained = (2 * table["place"] + table["y"]).to_numpy(), (table["split"] == 0).to_numpy()
    familiarity = Familiarity.fit(vectors[is_trained], pairs[is_trained])
    assert familiarity.is_unfamiliar(vectors[~is_trained][::10]).mean() < 0.05
    assert familiarity.is_unfamiliar(shoes["image_embeddings"][::50].astype(np.float32)).mean() > 0.98


def test_two_plug_ins_of_one_name_each_label_with_their_own_code(orch, tmp_path):
    found = []
    for name, change in (("first", ""), ("second", "[:, ::-1].copy()")):
        write_study(folder := tmp_path / name, concepts=3, experiments={"main": {"methods": "gls_pair"}})
        (folder / "witness.py").write_text((folder / "witness.py").read_text().replace(".numpy()", f".numpy(){change}"))
        orch("fit", folder / "sweep.yaml", "--output", f"{name}.safetensors").succeeded()
        cached = Labeller(f"{name}.safetensors").predict(folder / "images")
        found.append(Labeller(f"{name}.safetensors", cache=f"empty-{name}").predict(folder / "images"))
        assert_frame_equal(found[-1], cached)
    assert not found[0]["score"].equals(found[1]["score"])
