"""What each release stored still opens, and what programs written against it rely on is still there.

Each folder beside this file was written by the release of that name (`0.1.0` is commit 590359f), through `record.py`.
"""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from orchestrator import PrimitiveClassifier, __version__, load_run, predictions
from orchestrator.runs import files as run_files
from tests.release import interface
from tests.support.command import ROOT, embedded_counts, metrics_of, record_of

RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))
TABLES = ("curves", "radii", "trials", "outcomes", "pictures")
# The experiments of each release whose formulas or defaults have changed since. `beyond` tuned a few-shot cell on all
# of `val`, and a user's method has a cell of its own. The others have methods that now treat all images alike, or that
# add the log prior.
CORRECTED = {
    "0.1.0": {"own", "beyond"},
    "0.1.0-cbf0118": {"own", "beyond", "layers", "fused"},
    "0.2.0": {"own", "beyond", "layers", "fused", "groups", "options", "sample", "fallback"},
}
NEW_METRICS = [
    "mean_group_acc",
    "seen_field",
    "unseen_field",
    "seen_field@2",
    "unseen_field@2",
    "seen_field@3",
    "unseen_field@3",
]
# The parameters whose default has changed, as the changelog says.
NEW_DEFAULTS = {"PrimitiveClassifier": {"weighting": "by name, None"}}


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path):
    """Copy a release's files into the test's folder, its cache included, and return the original folder."""
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    return request.param


@pytest.fixture
def promised(release):
    return json.loads((release / "expected/interface.json").read_text())


def assert_holds(found, stored, **tolerances):
    """Later versions may add columns, but every stored one keeps its name, its type and its values."""
    assert_frame_equal(found.select(stored.columns), stored, **tolerances or {"check_exact": True})


def output_of(done):
    assert done.status == 0, done.err
    return pl.read_csv(io.StringIO(done.out), infer_schema_length=None)


def experiments_by_status(folder):
    found = {}
    for cell in record_of(folder)["cells"]:
        found.setdefault(cell["status"], set()).add(cell["experiment"])
    return found


def uncorrected(table, corrected):
    """The rows of a run's table that no corrected formula has changed."""
    if corrected and "metric" in table:
        table = table.filter(~pl.col("metric").is_in(NEW_METRICS))
    return table.filter(~pl.col("experiment").is_in(list(corrected))) if "experiment" in table else table


def in_order(table):
    """A user's method has moved to a cell of its own, which changes the ids and the order of rows."""
    return table.sort("experiment", "model", "method", "world", maintain_order=True).drop("cell")


def assert_run_opens_whole(release, recomputed=None):
    run = load_run("test")
    for name in ("metrics", *TABLES):
        found, stored = run.metrics if name == "metrics" else run.table(name), release / f"results/test/{name}.parquet"
        found, stored = (uncorrected(table, recomputed or {}) for table in (found, pl.read_parquet(stored)))
        if not recomputed:
            assert_holds(found, stored)
        elif name not in ("pictures", "outcomes"):  # those name files, which now hold the draws of further metrics
            found = found.filter(method="gde_pair") if name == "trials" else found  # tuned options now have trials too
            assert_holds(in_order(found), in_order(stored), abs_tol=1e-6, rel_tol=1e-6)
        assert len(stored)
    assert_holds(predictions(run, experiment="tuned"), pl.read_csv(release / "expected/predictions.csv"))


def test_a_run_opens_whole_and_gives_the_same_report(release, orch):
    assert_run_opens_whole(release)
    report = output_of(orch("report", "--format", "csv", "--metric", "hm_exact,worst_group_acc").succeeded())
    assert_holds(report, pl.read_csv(release / "expected/report.csv", infer_schema_length=None))
    assert orch("report", "--output", "page.html", "--against", "paper").status == 0


def test_a_new_column_leaves_a_run_readable(release, orch, monkeypatch):
    monkeypatch.setattr(run_files, "SCHEMA", pl.Schema(run_files.SCHEMA | {"later": pl.Int64()}))
    monkeypatch.setitem(run_files.TABLES, "curves", pl.Schema(run_files.TABLES["curves"] | {"later": pl.String()}))
    assert_run_opens_whole(release)
    run = load_run("test")
    assert run.metrics["later"].is_null().all() and run.table("curves")["later"].is_null().all()


def test_a_file_without_a_released_column_is_still_called_damaged(release, orch, tmp_path):
    metrics_of(release).drop("value").write_parquet(tmp_path / "results/test/metrics.parquet")
    done = orch("report")
    assert done.status == 2 and "metrics.parquet: missing or damaged" in done.err and "value" in done.err


@pytest.mark.slow
def test_a_cache_has_every_vector_and_gives_the_same_numbers_where_no_formula_was_corrected(release, orch, tmp_path):
    done, found = orch("sweep", "sweep.yaml").succeeded(), experiments_by_status(tmp_path)
    corrected = CORRECTED.get(release.name, {})
    assert found.keys() == {"computed"}  # a plug-in may have reached any cached result
    assert "to embed" not in done.out  # Talk2DINO is loaded only to score its patches again
    assert not any(embedded_counts(tmp_path) + embedded_counts(tmp_path, "prompts"))
    assert_run_opens_whole(release, corrected)
    assert record_of(release).keys() <= record_of(tmp_path).keys()
    assert (tmp_path / "results/test/earlier").exists() == bool(corrected)
    assert " 0 to compute" in orch("sweep", "sweep.yaml").succeeded().out
    assert experiments_by_status(tmp_path).keys() == {"cached"}

    done = orch("embed", "sweep.yaml", "--output", "again")
    assert done.status == 0 and "Loading" not in done.out
    for file in (release / "embeddings").rglob("*.npz"):
        again = np.load(tmp_path / "again" / file.relative_to(release / "embeddings"))
        for name, array in np.load(file).items():
            np.testing.assert_array_equal(again[name], array)


@pytest.mark.slow
def test_a_narrowed_sweep_keeps_the_other_rows_of_a_stored_run(release, orch, tmp_path):
    assert orch("data", "check", "sweep.yaml", "--cache", "empty").status == 0  # the moved images are hashed anew
    assert orch("sweep", "sweep.yaml", "--only", "experiment=texts", "--cache", "empty").status == 0
    corrected, stored = CORRECTED[release.name], metrics_of(release)
    reached = stored.filter(pl.col("method").is_in(["shrunk", "mine:Nearest"]))["cell"].to_list()  # by a plug-in
    expected = uncorrected(stored, corrected).filter(~pl.col("cell").is_in(reached))
    assert "kept" in experiments_by_status(tmp_path) and expected["experiment"].n_unique() > 2
    assert_holds(uncorrected(metrics_of(tmp_path), corrected), expected, abs_tol=1e-6)
    (earlier,) = (tmp_path / "results/test/earlier").iterdir()  # the other rows are out of date, but not lost
    assert_holds(load_run(earlier).metrics, stored)


@pytest.mark.slow
def test_exported_embeddings_and_plug_ins_give_the_same_numbers(release, orch, tmp_path):
    exported = "models.colours={encoder: precomputed, path: 'embeddings/{dataset}/colours.npz'}"
    only = ("--only", "model=colours,stored", "--only", "experiment=main,beyond,own,groups,structure")
    assert orch("sweep", "sweep.yaml", "--set", exported, *only, "--cache", "empty", "--results", "new").status == 0
    found = load_run("new/test").metrics
    stored = metrics_of(release).join(found, on=["experiment", "model"], how="semi", maintain_order="left")
    assert found["experiment"].n_unique() == 5
    tables = (in_order(uncorrected(table, CORRECTED[release.name])) for table in (found, stored))
    assert_holds(*tables, abs_tol=1e-6)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("colours", ["images", "--plugins", ".", "--set", "options.gains=gains.txt"]),
        ("dino", ["images", "--set", "name=dino"]),
        ("tuned", ["stored.npz"]),
        ("groups", ["stored.npz"]),
        ("layers", ["images", "--set", "name=dino"]),
        ("fused", ["stored.npz"]),
        ("sample", ["stored.npz"]),
        ("fallback", ["stored.npz"]),
        ("options", ["stored.npz", "--plugins", "."]),
    ],
)
def test_a_fitted_file_gives_the_same_labels(release, orch, name, arguments):
    if not (release / f"fitted/{name}.safetensors").exists():
        pytest.skip("this release could not make such a fit")
    found = output_of(
        orch("predict", f"fitted/{name}.safetensors", *arguments, "--top", 2, "--format", "csv").succeeded()
    )
    assert_holds(found, pl.read_csv(release / f"expected/{name}.csv"), abs_tol=1e-4)


def test_a_classifier_gives_the_same_labels(release):
    classifier = PrimitiveClassifier.load(release / "fitted/classifier.safetensors")
    guesses = classifier.predict_top(np.load(release / "stored.npz")["image_embeddings"], 1)
    found = pl.DataFrame([row[0]._asdict() for row in guesses])
    assert_holds(found, pl.read_csv(release / "expected/classifier.csv"), abs_tol=1e-4)
    assert (classifier.method, classifier.whitening) == ("gls_pair", "paper")


@pytest.mark.parametrize(("part", "describe"), [("commands", interface.commands), ("python", interface.python_names)])
def test_every_flag_and_parameter_remains_and_none_is_newly_required(promised, part, describe):
    today = describe()
    for name, parameters in promised[part].items():
        assert (parameters | NEW_DEFAULTS.get(name, {})).items() <= today[name].items(), name
        assert not [key for key in today[name].keys() - parameters if today[name][key].endswith("required")], name


@pytest.mark.slow
def test_every_sweep_key_and_cell_id_remains(release, promised, orch):
    def planned_cells(sweep):
        return json.loads(orch("sweep", sweep, "--dry-run", "--json").succeeded().out)["cells"]

    assert set(promised["sweep_keys"]) <= set(interface.sweep_keys())
    assert set(promised["dry_run_keys"]) <= planned_cells(release / "sweep.yaml")[0].keys()
    for name, experiments in promised["cell_ids"].items():
        if "beyond" in name or "demo" in name:  # their methods have other default weights now, and so other cells
            continue
        cells, ids = planned_cells(release / "sweeps" / name), " ".join(experiments.values()).split()
        changed = {(c["geometry"], c["whitening"]) for c, was in zip(cells, ids, strict=True) if c["cell"] != was}
        assert changed <= {("euclidean", "paper")}, name  # whose default shrinkage was 0


def test_only_the_migration_and_the_changelog_name_a_release():
    names = {part for release in RELEASES for part in release.name.split("-")} | {"590359f"}
    files = [path for folder in ("orchestrator", "tasks", "benchmarks") for path in (ROOT / folder).rglob("*.py")]
    files += [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    naming = {path.name for path in files if any(name in path.read_text() for name in names - {__version__})}
    assert naming == {"migration.py", "CHANGELOG.md"} and f"## {__version__}" in (ROOT / "CHANGELOG.md").read_text()


def test_a_record_of_the_wrong_type_names_its_key(release, orch, tmp_path):
    (tmp_path / "results/test/run.json").write_text(json.dumps(record_of(release) | {"failures": [{"cell": "a"}]}))
    assert "run.json: missing or damaged (failures.0.label" in orch("report").refused().err
