"""orch deletes and replaces only what it wrote."""

import shutil

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from safetensors.numpy import save_file

from tests.support.synthetic import write_sweep

pytestmark = pytest.mark.usefixtures("stored")

HASH_LIKE = "0123456789abcdef01234567"
ONE_FIT = {"main": {"methods": ["int_prim"]}}


def plant(folder, *names):
    """Write a file of the user's under each name, and return what tells whether they are all as they were."""
    for name in names:
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".parquet":
            pl.DataFrame({"mine": [1, 2]}).write_parquet(path)
        elif path.suffix == ".npz":
            np.savez(path, images=["a"], image_embeddings=[[1.0]])
        elif path.suffix == ".safetensors":
            save_file({"weight": np.ones(3)}, path)
        else:
            path.write_text("Sample A: 300 cells counted\n\nimage,attr,obj\n")
    before = {name: (folder / name).read_bytes() for name in names}
    return lambda: all((folder / name).is_file() and (folder / name).read_bytes() == before[name] for name in names)


def test_a_run_in_a_folder_of_the_users_leaves_their_files(orch, tmp_path):
    names = ["labels/train.parquet", "outcomes/a.npz", f"labels/{HASH_LIKE}.parquet", f"outcomes/{HASH_LIKE}.npz"]
    intact = plant(tmp_path / "test", *names, "mine.parquet", "splits/toy.parquet")
    for geometry in ("euclidean", "spherical"):
        orch("sweep", write_sweep(tmp_path, experiments={"main": {"geometry": geometry}}), "--results", ".").succeeded()
        assert intact()
    named = set(pl.read_parquet(tmp_path / "test/outcomes.parquet")["file"])
    assert {path.name for path in (tmp_path / "test/outcomes").iterdir()} == named | {"a.npz", f"{HASH_LIKE}.npz"}


@pytest.mark.parametrize("name", ["metrics.parquet", "run.json", "curves.parquet", "splits/toy.parquet"])
def test_a_run_refuses_to_replace_a_file_of_the_users(orch, tmp_path, name):
    pl.read_csv("labels.csv").drop("split").write_csv("labels.csv")
    intact = plant(tmp_path / "test", name)
    assert f"{name}: the run would replace" in orch("sweep", write_sweep(tmp_path), "--results", ".").refused().err
    assert intact()


def test_a_table_that_pandas_saved_again_is_read_and_kept(orch, tmp_path):
    import pandas as pd

    write_sweep(tmp_path, experiments={"main": {"shots": [1, "all"], "seeds": 2}})
    orch("sweep", "sweep.yaml").succeeded()
    before = orch("report").succeeded().out
    for path in (tmp_path / "results/test").glob("*.parquet"):
        pd.read_parquet(path).assign(remark="mine").to_parquet(path)
    assert orch("report").succeeded().out == before
    assert "are kept in" in orch("sweep", "sweep.yaml").succeeded().out
    assert "remark" in pl.read_parquet(next(tmp_path.glob("results/test/earlier/*/metrics.parquet"))).columns
    assert orch("report").succeeded().out == before


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["report", "--output", "README.md"], "README.md"),
        (["report", "--output", "paper.tex"], "paper.tex"),
        (["report", "--output", "index.html"], "index.html"),
        (["report", "--output", "other.csv"], "other.csv"),
        (["report", "--output", "notes.txt"], "notes.txt"),
        (["fit", "sweep.yaml", "--output", "model.safetensors"], "model.safetensors"),
        (["embed", "sweep.yaml", "--output", "out"], "out/toy/mine.npz"),
        (["predict", "fit.safetensors", "mine.npz", "--output", "other.csv"], "other.csv"),
        (["predict", "fit.safetensors", "mine.npz", "--output", "other.json"], "other.json"),
        (["predict", "fit.safetensors", "mine.npz", "--output", "other.txt"], "other.txt"),
    ],
)
def test_an_output_replaces_only_an_unedited_one_or_an_empty_file(orch, tmp_path, command, name):
    orch("sweep", write_sweep(tmp_path, experiments=ONE_FIT)).succeeded()
    orch("fit", "sweep.yaml", "--output", "fit.safetensors").succeeded()
    intact = plant(tmp_path, name)
    assert f"{name}: this exists, and is not" in orch(*command).refused().err and intact()
    (tmp_path / name).write_bytes(b"")
    for _ in range(2):
        assert orch(*command).status == 0 and (tmp_path / name).stat().st_size
    orch("cache", "prune", "all").succeeded()
    orch(*command).succeeded()
    (tmp_path / name).write_bytes(edited := (tmp_path / name).read_bytes() + b"\n")
    assert f"{name}: this exists" in orch(*command).refused().err and (tmp_path / name).read_bytes() == edited


def test_figures_replace_only_figures(orch, tmp_path):
    orch("sweep", write_sweep(tmp_path, experiments=ONE_FIT)).succeeded()
    for _ in range(2):
        orch("report", "--figures", "figures").succeeded()
    Figure().savefig(mine := next((tmp_path / "figures").glob("*.png")))
    before = mine.read_bytes()
    assert f"{mine.name}: this exists" in orch("report", "--figures", "figures").refused().err
    assert mine.read_bytes() == before


def test_the_classifier_does_not_save_over_a_models_weights(tmp_path):
    from orchestrator import InputError, PrimitiveClassifier

    intact = plant(tmp_path, "model.safetensors", "fit.safetensors.part")
    fitted = PrimitiveClassifier(method="int_prim").fit(np.eye(4) + 1, [[a, o] for a in "ab" for o in "xy"])
    with pytest.raises(InputError, match="is not known to be as orch wrote it"):
        fitted.save(tmp_path / "model.safetensors")
    for _ in range(2):
        fitted.save(tmp_path / "fit.safetensors")
    assert intact()


def test_pruning_leaves_the_users_files_in_the_caches_folder(orch, tmp_path):
    orch("sweep", write_sweep(tmp_path, experiments=ONE_FIT), "--cache", ".").succeeded()
    intact = plant(tmp_path / "v1", "embeddings/mine.npz", "results/study/table.parquet", "files/a.txt", "downloads/b")
    orch("cache", "prune", "all", "--cache", ".").succeeded()
    shutil.rmtree("results")
    assert intact() and "1 computed" in orch("sweep", "sweep.yaml", "--cache", ".").succeeded().out


def test_an_unknown_suffix_and_a_bias_that_is_no_number_are_refused(orch, tmp_path):
    orch("fit", write_sweep(tmp_path, experiments=ONE_FIT), "--output", "fit.safetensors").succeeded()
    predict = ("predict", "fit.safetensors", "mine.npz")
    assert "writes no .xlsx file" in orch(*predict, "--output", "labels.xlsx").refused().err
    orch(*predict, "--output", "labels.xlsx", "--format", "csv").succeeded()
    for bias in ("nan", "inf"):
        assert "not a finite number" in orch(*predict, "--bias", bias).refused().err


def test_a_backup_that_cannot_be_finished_leaves_no_part_and_the_run_as_it_was(orch, tmp_path, monkeypatch):
    from orchestrator.runs import frames
    from tasks.atomic import StorageError, write_file

    def fill_the_disk(path, content):
        if path.name == "metrics.parquet":
            raise StorageError("no space left")
        write_file(path, content)

    def files():
        paths = (tmp_path / "results/test").glob("**/*.*")  # groups.parquet is worked out again from the others
        return {path: path.read_bytes() for path in paths if path.is_file() and path.name != "groups.parquet"}

    orch("sweep", write_sweep(tmp_path, experiments=ONE_FIT)).succeeded()
    before = files()
    monkeypatch.setattr(frames, "write_file", fill_the_disk)
    done = orch("sweep", "sweep.yaml", "--set", "experiments.main.geometry=spherical")
    assert done.status == 1 and files() == before and not list(tmp_path.glob("results/test/earlier/*"))
