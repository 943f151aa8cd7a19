"""Sweeps and exports of models with text, through the actors."""

import json

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal

from tasks.datasets.prompts import Prompts
from tasks.embeddings import Embeddings, TextTable
from tasks.study.settings import Settings
from tests.support.checkpoints import embedder_of
from tests.support.command import embedded_counts, heavy_imports, metrics_of, record_of, statuses
from tests.support.dense import DenseCell, dense_metrics, literal_pooled_scores
from tests.support.synthetic import make_labels, write_images, write_sweep

LABELS = make_labels(attrs=4, objs=4)
NUMBERS = {"pair": np.arange(16), "attr": np.arange(4), "obj": np.arange(4)}
EXPERIMENTS = {"main": {"weighting": "alignment", "world": ["open", "closed"]}, "groups": {"task": "robustness"}}


@pytest.fixture
def files(tmp_path):
    return [(tmp_path / name).read_bytes() for name in write_images(tmp_path, LABELS, ".jpg")]


def texts_of(embedder):
    return {k: TextTable(n, embedder.texts(Prompts().fill(k, LABELS, n)).vectors) for k, n in NUMBERS.items()}


def assert_metrics(table, method, scores, world="open"):
    expected = dense_metrics(scores, LABELS.pairs_of("test"), LABELS.mask("train").ravel(), 4)
    found = dict(table.filter(experiment="main", method=method, world=world).select("metric", "value").rows())
    assert {name: found[name] for name in expected} == pytest.approx(expected)


@pytest.mark.slow
def test_all_five_methods_with_alignment_weights(orch, tmp_path, files, tiny_meru, tiny_clip):
    models = {"meru": tiny_meru, "clip": {"encoder": "open_clip", "name": str(tiny_clip)}}
    assert orch("sweep", sweep := write_sweep(tmp_path, models=models, experiments=EXPERIMENTS)).status == 0
    assert embedded_counts(tmp_path, "prompts") == [24, 24]
    assert [weights["curvature"] for weights in record_of(tmp_path)["weights"]] == [pytest.approx(0.3), None]
    assert heavy_imports("sweep", sweep, cwd=tmp_path) == []

    for (name, keys), geometry in zip(models.items(), ("hyperbolic", "spherical"), strict=True):
        embedder = embedder_of(tmp_path, **keys)
        embeddings = Embeddings(LABELS, embedder.files(files).vectors, geometry, embedder.encoder.curvature)
        oracle = DenseCell(
            Settings(
                geometry=geometry, weighting="alignment", whitening="none", base_point="weighted", temperature=0.09
            ),
            embeddings,
            texts_of(embedder),
        )
        for method in ("zs_pair", "zs_prim", "gde_pair", "gde_prim", "int_prim"):
            assert_metrics(metrics_of(tmp_path).filter(model=name), method, oracle.scores(method, "open"))


@pytest.mark.slow
def test_only_new_prompts_are_embedded_and_only_images_depend_on_preprocessing(orch, tmp_path, files, tiny_meru):
    orch("sweep", write_sweep(tmp_path, models={"m": tiny_meru})).succeeded()
    orch("sweep", write_sweep(tmp_path, models={"m": tiny_meru}, prompts={"obj": "a {obj}"})).succeeded()
    assert (embedded_counts(tmp_path), embedded_counts(tmp_path, "prompts")) == ([0], [4])
    for change in ({"preprocess": {"squash": True}}, {"precision": "bf16"}):
        orch("sweep", write_sweep(tmp_path, models={"m": tiny_meru | change})).succeeded()
        assert (embedded_counts(tmp_path), embedded_counts(tmp_path, "prompts")) == ([len(files)], [0])
    assert record_of(tmp_path)["weights"][0]["precision"] == "bfloat16"


@pytest.mark.slow
@pytest.mark.usefixtures("shared_ray")
def test_talk2dino_pools_the_patches_by_each_candidate(orch, tmp_path, files, tiny_talk2dino):
    feasible = {"feasibility": "primitives", "methods": ["zs_pair", "zs_prim"], "top_k": 2}
    sweep = write_sweep(tmp_path, models={"dino": tiny_talk2dino}, experiments=EXPERIMENTS | {"feasible": feasible})
    assert orch("sweep", sweep).status == 0
    assert heavy_imports("sweep", sweep, cwd=tmp_path) == []
    table, embedder = metrics_of(tmp_path), embedder_of(tmp_path, **tiny_talk2dino)
    with torch.inference_mode():
        patches = embedder.patches(embedder.decode(files, embedder.rendering), "float32").numpy()
    texts = texts_of(embedder)
    pairs, attrs, objs = (literal_pooled_scores(patches[LABELS.rows("test")], t.vectors) for t in texts.values())
    for world in ("open", "closed"):
        barred = np.where(LABELS.candidates(world, "test").ravel(), 0, -np.inf)
        assert_metrics(table, "zs_pair", pairs + barred, world)
        assert_metrics(table, "zs_prim", (attrs[:, :, None] + objs[:, None]).reshape(-1, 16) + barred, world)
    accuracy = 100 * np.mean(objs.argmax(axis=1) == LABELS.pairs_of("test") % 4)
    assert table.filter(method="zs_prim", metric="avg_acc")["value"].item() == pytest.approx(accuracy)
    plain = Embeddings(LABELS, patches.mean(axis=1), "euclidean")
    oracle = DenseCell(
        Settings(
            geometry="euclidean", weighting="alignment", whitening="none", base_point="weighted", temperature=0.09
        ),
        plain,
        texts,
    )
    assert_metrics(table, "gde_pair", oracle.scores("gde_pair", "open"))
    filtered = table.filter(experiment="feasible", method="zs_pair").with_columns(experiment=pl.lit("main"))
    feasibility = DenseCell(
        Settings(geometry="euclidean", weighting="uniform", whitening="none", base_point="weighted"), plain, texts
    ).feasibility()
    kept = LABELS.mask("train") | (feasibility >= filtered["feasibility_threshold"][0] - 1e-5)
    assert_metrics(filtered, "zs_pair", np.where(kept.ravel(), pairs, -np.inf))
    assert filtered.filter(metric="hm_val@2")["value"].item() is not None


@pytest.mark.slow
def test_exported_files_stand_in_for_their_models(orch, tmp_path, files, tiny_meru, tiny_talk2dino):
    models = {"meru": tiny_meru, "a/b": tiny_talk2dino, "gone": {"encoder": "meru", "checkpoint": "gone.pth"}}
    sweep = write_sweep(tmp_path, models=models, experiments=EXPERIMENTS)
    done = orch("embed", sweep, "--output", "out")
    assert done.status == 1 and "model 'gone'" in done.err and not (tmp_path / "results").exists()
    assert heavy_imports("embed", sweep, "--output", "again", "--only", "model=meru", cwd=tmp_path) == []
    assert orch("sweep", sweep).status == 1  # for the model that is gone
    direct = metrics_of(tmp_path).filter((pl.col("model") == "meru") | pl.col("weighting").is_not_null())
    assert not any(embedded_counts(tmp_path))

    dino, meru = sorted((tmp_path / "out" / "toy").iterdir())
    assert np.load(meru)["images"].tolist() == [f"images/{row}.jpg" for row in range(len(files))]
    models = {name: {"encoder": "precomputed", "path": str(path)} for name, path in (("meru", meru), ("a/b", dino))}
    done = orch("sweep", write_sweep(tmp_path, models=models, experiments=EXPERIMENTS)).succeeded()
    assert "zs_pair, zs_prim for a/b (its zero-shot scores need patches" in done.out
    assert_frame_equal(metrics_of(tmp_path), direct)


PLUGIN = """
import numpy as np
from helpers.sizes import SIDE

class Colours:
    geometry = "hyperbolic"
    curvature = 0.5
    preprocess = {"resize": SIDE, "crop": SIDE}

    def __init__(self, device, gains, power=1, label=""):
        assert (power, label) == (3, "007")
        self.gains = np.loadtxt(gains)

    def encode_images(self, pixels):
        return pixels.flatten(1).cpu().numpy() * self.gains

    def encode_texts(self, prompts):
        return [np.random.default_rng(list(prompt.encode())).normal(size=3 * SIDE**2).tolist() for prompt in prompts]
"""


@pytest.mark.usefixtures("files")
@pytest.mark.slow
def test_a_plug_in_counts_by_its_source_and_its_files(orch, tmp_path):
    (tmp_path / "helpers").mkdir()
    for name, text in {
        "mine.py": PLUGIN,
        "helpers/sizes.py": "SIDE = 2",
        "gains.txt": "0.1",
        "tasks.py": "1 / 0",
    }.items():
        (tmp_path / name).write_text(text)
    model = {"encoder": "mine:Colours", "options": {"gains": "gains.txt", "power": 3, "label": "007"}}
    sweep = write_sweep(tmp_path, models={"mine": model})
    assert (
        json.loads(orch("sweep", sweep, "--dry-run", "--json").succeeded().out)["cells"][0]["geometry"] == "hyperbolic"
    )
    assert orch("sweep", sweep).status == 0 and metrics_of(tmp_path)["method"].n_unique() == 5
    for name, text, status in (
        ("tasks.py", "", "cached"),
        ("helpers/sizes.py", "SIDE = 3 ", "computed"),
        ("gains.txt", "0.2", "computed"),
    ):
        (tmp_path / name).write_text(text)
        orch("sweep", sweep).succeeded()
        assert statuses(tmp_path) == [status] * 2


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    ("source", "status", "message"),
    [
        (None, 2, "there is no mine.py in"),
        ("class Colors: pass", 2, "Did you mean 'Colors'"),
        ("\nimport absent_package", 2, "mine.py, line 2: ModuleNotFoundError"),
        ("class Colours: pass", 2, "no method `encode_images`"),
        (
            "class Colours:\n def __init__(self, device): pass\n def encode_images(self, x): return x",
            1,
            "one row for each",
        ),
    ],
)
def test_a_faulty_plug_in(orch, tmp_path, source, status, message):
    if source:
        (tmp_path / "mine.py").write_text(source)
    done = orch("sweep", write_sweep(tmp_path, models={"mine": {"encoder": "mine:Colours"}}))
    assert done.status == status and message in done.err and "Traceback" not in done.err
