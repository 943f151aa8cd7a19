"""Methods of the user's own that take options, learn, are tuned and are saved. The class is the manual's example."""

import json
import re

import polars as pl
import pytest
import safetensors.torch

from orchestrator import InputError, Labeller, load_run, make_table, predictions
from orchestrator.report.figures import charts_of
from orchestrator.runs.scores import scores_of
from tests.support.command import ROOT, metrics_of, record_of, statuses
from tests.support.synthetic import write_sweep

NETWORK = re.search(r"(?s)```python\n(# network\.py.*?)```", (ROOT / "docs/adding-a-method.md").read_text())[1]
MLP = {
    "plugin": "network:Network",
    "display_name": "Small MLP",
    "options": {"hidden": 16, "decay": {"tune": [50, 0.1]}},
}
READER = """
class Reader:
    def fit(self, primitives):
        assert primitives.seed == 7
        self.keys = {kind: primitives.prompts(kind) for kind in ("attr", "obj")}

    def concept_scores(self, points, kind):
        return points / points.norm(dim=1, keepdim=True) @ (self.keys[kind].T / self.keys[kind].norm(dim=1))
"""


@pytest.fixture(autouse=True)
def files(tmp_path, stored):
    (tmp_path / "network.py").write_text(NETWORK)
    (tmp_path / "reader.py").write_text(READER)


@pytest.mark.slow
def test_the_manuals_network_is_tuned_on_val_seeded_and_saved(orch, tmp_path, monkeypatch):
    methods = {"mlp": MLP, "again": MLP, "other": MLP | {"seed": 1}}
    methods["reader"] = {"plugin": "reader:Reader", "prompts": ["attr", "obj"], "seed": 7}
    orch("sweep", write_sweep(tmp_path, methods=methods)).succeeded()
    values = {name: rows["value"].to_list() for (name,), rows in metrics_of(tmp_path).group_by("method")}
    assert values["mlp"] == values["again"] != values["other"] and values["reader"][:2] == values["zs_prim"][:2]
    assert set(metrics_of(tmp_path).filter(method="mlp")["options.decay"]) == {0.1}
    trials = load_run().table("trials").filter(method="mlp")
    assert trials.select("options.decay", "chosen").rows() == [(50, False), (0.1, True)]
    assert "(mlp): options.decay 0.1" in " ".join(orch("report", "--full", "--figures", "f").succeeded().out.split())
    assert "Small MLP" in orch("table", "--only", "method=mlp,int_prim").succeeded().out

    orch("fit", "sweep.yaml", "--only", "method=mlp").succeeded()
    tested = predictions(load_run(), method="mlp").join(Labeller("model.safetensors").predict("mine.npz"), on="image")
    assert tested.select("calibrated_attr", "calibrated_obj").rows() == tested.select("attr_right", "obj_right").rows()

    monkeypatch.setenv("ORCH_CACHE", str(tmp_path / "elsewhere"))
    assert "If you trust that code" in orch("predict", "model.safetensors", "mine.npz").refused().err
    with safetensors.safe_open("model.safetensors", "pt") as file:
        metadata, tensors = file.metadata(), {name: file.get_tensor(name) for name in file.offset_keys()}
    about = json.loads(metadata["orch.fitted"])
    (tmp_path / "train.py").write_text("open('ran', 'w')")
    for module, message in (("zipfile", "needs zipfile.py"), ("train", "other code")):
        about["plugin"] |= {"reference": f"{module}:ZipFile", "files": [f"{module}.py"]}
        safetensors.torch.save_file(tensors, "forged", metadata | {"orch.fitted": json.dumps(about)})
        assert message in orch("predict", "forged", "mine.npz", "--plugins", ".").refused().err
    assert not (tmp_path / "ran").exists()
    (tmp_path / "network.py").write_text(NETWORK + "# edited\n")
    with pytest.raises(InputError, match="fitted with other code"):
        Labeller("model.safetensors", plugins=".")
    assert metadata["orch.format_version"] == "5"


@pytest.mark.slow
def test_the_manuals_network_gives_an_ablation_table_over_an_option_and_three_seeds(orch, tmp_path):
    methods = {"mlp": {"plugin": "network:Network", "options": {"hidden": {"each": [2, 16]}}, "seed": [0, 1, 2]}}
    orch("sweep", write_sweep(tmp_path, methods=methods, experiments={"main": {"methods": "mlp"}})).succeeded()
    rows = metrics_of(tmp_path).filter(metric="hm_exact")
    expected = rows.group_by("options.hidden").agg(pl.mean("value"), sd=pl.std("value")).sort("options.hidden")
    assert len(rows) == 6 and expected["sd"].min() > 0
    table = make_table().frame()
    assert table["hidden"].to_list() == ["2", "16"]
    assert table.select("toy", "toy sd").to_numpy() == pytest.approx(expected.select("value", "sd").to_numpy())
    for text in (orch("table", "--decimals", 2).succeeded().out, orch("report", "--full").succeeded().out):
        assert all(f"{mean:.2f}±{sd:.2f}" in text for _, mean, sd in expected.rows())
    assert make_table(rows="method_seed", columns="options.hidden").frame().height == 3


@pytest.mark.slow
def test_a_class_that_does_not_come_back_as_it_was_is_not_saved(orch, tmp_path):
    forgetful = "\nclass Forgetful(Network):\n    def state_dict(self):\n"
    forgetful += "        return {k: v if k == 'sizes' else 0 * v for k, v in super().state_dict().items()}\n"
    (tmp_path / "network.py").write_text(NETWORK + forgetful)
    sweep = write_sweep(tmp_path, methods={"mlp": {"plugin": "network:Forgetful"}})
    assert "scores differ afterwards" in orch("fit", sweep, "--only", "method=mlp").refused().err
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize("is_installed", [True, False])
def test_a_class_is_found_again_if_it_is_installed_or_imports_late(orch, tmp_path, monkeypatch, is_installed):
    (package := tmp_path / ("site/nets" if is_installed else "nets")).mkdir(parents=True)
    (package / "helper.py").write_text("SIGN = 1")
    late = NETWORK.replace("return self.logits(", "from nets.helper import SIGN\n        return SIGN * self.logits(")
    (package / "__init__.py").write_text(NETWORK if is_installed else late)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")
    orch("fit", write_sweep(tmp_path, methods={"mlp": {"plugin": "nets:Network"}}), "--only", "method=mlp").succeeded()
    assert Labeller("model.safetensors").predict("mine.npz")["attr"].n_unique() > 1


def test_options_are_part_of_a_results_key():
    from orchestrator.sweepfile.experiment import MethodSpec
    from tasks.study.settings import Evaluation

    changes = [{}, {"seed": 1}, {"options": {"a": 1}}, {"options": {"a": True}}, {"prompts": "pair"}]
    methods = (MethodSpec.model_validate({"plugin": "a:B"} | change).own_method() for change in changes)
    assert len({json.dumps(Evaluation("czsl", "m", own_method=method).definition) for method in methods}) == 5
    assert "own_method" not in Evaluation("czsl", "gde_pair").definition


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"methods": {"knn": MLP}}, "cannot name a method of your own"),
        ({"methods": {"mlp": {"plugin": "Network"}}}, "expected module:Class"),
        ({"methods": {"mlp": MLP | {"options": {"weights": {"of": ["mine.npz"]}}}}}, "is a file"),
        ({"methods": {"mlp": MLP | {"options": {"decay": {"tune": [[1, 2]]}}}}}, "a number, a word"),
        ({"methods": {"mlp": MLP | {"options": {"decay": {"each": []}}}}}, "empty"),
        ({"methods": {"mlp": MLP | {"options": {"decay": {"tune": {"low": 0, "high": 1}}}}}}, "`samples`"),
        ({"methods": {"mlp": MLP}, "experiments": {"main": {"methods": "mpl"}}}, "Did you mean 'mlp'"),
    ],
)
def test_a_wrong_entry_is_refused(orch, tmp_path, keys, message):
    assert message in " ".join(orch("sweep", write_sweep(tmp_path, **keys), "--dry-run").refused().err.split())


OPTIONS = """
class Options:
    def __init__(self, sign, kind="tangent", scale=1):
        assert isinstance(sign, bool) and isinstance(kind, str)
        print("made with", sign, kind, scale)
        self.sign, self.kind = 1 if sign else -1, kind

    def fit(self, primitives):
        self.means = {kind: getattr(primitives, self.kind)(kind) for kind in ("attr", "obj")}

    def concept_scores(self, points, kind):
        return self.sign * points @ self.means[kind].T
"""


@pytest.mark.slow
def test_words_and_booleans_are_tuned_and_an_option_is_an_axis(orch, tmp_path):
    def sweep(*scales):
        options = {
            "sign": {"tune": [False, True]},
            "kind": {"tune": ["tangent", "intrinsic"]},
            "scale": {"each": scales},
        }
        methods = {"mine": {"plugin": "options:Options", "options": options}}
        return write_sweep(tmp_path, methods=methods, experiments={"main": {"methods": ["mine", "gde_pair"]}})

    (tmp_path / "options.py").write_text(OPTIONS)
    assert "ran 8 trials" in orch("sweep", sweep(1, 2)).succeeded().out
    rows = metrics_of(tmp_path).filter(metric="hm_exact").select("method", "options.sign", "options.scale").rows()
    assert set(rows) == {("gde_pair", None, None), ("mine", True, 1), ("mine", True, 2)}
    assert set(load_run().table("trials")["options.kind"]) == {"tangent", "intrinsic"}
    report = " ".join(orch("report", "--full").succeeded().out.split())
    assert "scale 2: options.kind" in report and "options.sign true" in report
    run = load_run()
    (tuning,) = (chart for chart in charts_of(run, scores_of(run)) if chart.name.startswith("tuning"))
    ticks = [[tick.get_text() for tick in panel.get_xticklabels()] for panel in tuning.draw().axes]
    assert sorted(ticks) == [["false", "true"], ["intrinsic", "tangent"]]
    assert "made with False intrinsic 2" in (tmp_path / "results/test/plugins.log").read_text()
    assert all(min(cell["method_seconds"].values()) > 0 for cell in record_of(tmp_path)["cells"])
    assert "ran 4 trials" in orch("sweep", sweep(1, 2, 3), "--only", "options.scale=3").succeeded().out
    assert sorted(statuses(tmp_path)) == ["cached", "computed", "kept", "kept"]
    assert set(metrics_of(tmp_path)["options.sign"]) == {None, True}


@pytest.mark.parametrize(("options", "words"), [({"sign": True, "scael": 2}, "Did you mean 'scale'"), ({}, "'sign'")])
def test_a_misspelt_or_missing_option_fails_before_any_work(orch, tmp_path, options, words):
    (tmp_path / "options.py").write_text(OPTIONS)
    sweep = write_sweep(tmp_path, methods={"mine": {"plugin": "options:Options", "options": options}})
    assert words in orch("sweep", sweep).refused().err and not (tmp_path / "results/test/run.json").exists()
    assert words in orch("sweep", sweep, "--dry-run").refused().err
    assert (doctor := orch("doctor", sweep)).status != 0 and words in " ".join(doctor.out.split())
