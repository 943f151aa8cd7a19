"""The bundled sweeps of the paper."""

import json
import re
import shlex
import shutil
from itertools import product

import polars as pl
import pytest

from orchestrator.sweepfile.load import load_sweep
from tests.support.checkpoints import VISION, write_meru, write_open_clip
from tests.support.command import ROOT, metrics_of, record_of
from tests.support.layouts import VOCABULARIES, write_celeba, write_czsl, write_waterbirds

PAPER = ROOT / "sweeps" / "paper.yaml"
PUBLISHED = pl.read_csv(ROOT / "results" / "published.csv")
KEYS = ["dataset", "model", "geometry", "weighting", "whitening", "method"]
TASKS = {3: "robustness", 5: "analysis"}


def test_the_plan_has_a_cell_for_every_published_figure(orch, monkeypatch, tmp_path):
    monkeypatch.setenv("ORCH_DATA", str(tmp_path))
    planned = {
        (cell["task"], *(cell[key] for key in KEYS[:-1]), method)
        for cell in json.loads(orch("sweep", PAPER, "--dry-run", "--json").succeeded().out)["cells"]
        if cell["worlds"] in (["open"], [])
        and cell["base_point"] in ("weighted", None)
        and cell["temperature"] in (0.09, None)
        for method in cell["methods"] or [None]
    }
    assert len(PUBLISHED) == 829
    assert {(TASKS.get(table, "czsl"), *row) for table, *row in PUBLISHED.select("table", *KEYS).rows()} <= planned


def test_the_baselines_share_the_papers_embeddings(orch):
    paper, baselines = load_sweep(PAPER), load_sweep(path := PAPER.with_name("baselines.yaml"))
    assert (paper.datasets, paper.prompts) == (baselines.datasets, baselines.prompts)
    assert all(paper.models[name] == model for name, model in baselines.models.items())
    cells = json.loads(orch("sweep", path, "--dry-run", "--json").succeeded().out)["cells"]
    assert {(*cell["worlds"],) for cell in cells if cell["task"] == "czsl"} == {("open", "closed")}


def test_the_tuned_sweep_differs_only_in_its_experiments():
    paper, tuned = load_sweep(PAPER), load_sweep(PAPER.with_name("paper-tuned.yaml"))
    assert (paper.models, paper.datasets, paper.prompts) == (tuned.models, tuned.datasets, tuned.prompts)
    assert tuned.experiments["main"].temperature[0].tune == tuple(n / 100 for n in range(1, 31))


@pytest.fixture
def benchmarks(monkeypatch, tmp_path):
    """Write miniatures of the paper's six datasets, and point `ORCH_DATA` at them."""
    monkeypatch.setenv("ORCH_DATA", str(data := tmp_path / "data"))
    for name in VOCABULARIES:
        write_czsl(data / name.replace("ut-zappos", "ut-zap50k"), name, raw=True)
    write_waterbirds(data)
    write_celeba(data / "celeba", "kaggle")


LOGGING_ENCODER = """
import numpy as np

class Logging:
    geometry = "spherical"
    preprocess = {"resize": 4, "crop": 4}

    def __init__(self, device, log):
        self.log = log

    def encode_images(self, pixels):
        return pixels.flatten(1)

    def encode_texts(self, prompts):
        with open(self.log, "a") as file:
            file.writelines(prompt + "\\n" for prompt in prompts)
        return np.random.default_rng(0).normal(size=(len(prompts), 48))
"""


def authors_prompts():
    """Every prompt of the miniature datasets, with its labels written out as the authors' code writes them."""
    in_pairs = [
        (["old", "ripe", "wet"], ["apple", "car", "dog"]),
        (["faux fur", "leather", "suede"], ["boots mid-calf", "sandals", "shoes flats"]),
        (["chain-link", "in_the_air", "orange"], ["orange", "t_shirt", "teddy_bear"]),
        (["black", "blue", "red"], ["dress", "shirt", "suit"]),
    ]
    attrs = "old|ripe|wet|Faux.Fur|Leather|Suede|chain-link|in the air|orange|black|blue|red"
    objs = "apple|car|dog|Boots.Mid-Calf|Sandals|Shoes.Flats|orange|t shirt|teddy bear|dress|shirt|suit"
    return {
        *(f"an image of a {attr} {obj}" for own in in_pairs for attr, obj in product(*own)),
        *(f"A picture of something {attr}" for attr in attrs.split("|")),
        *(f"A picture of {obj}" for obj in [*objs.split("|"), "landbird", "waterbird", "blonde", "dark"]),
        *(
            f"This is a picture of a {place}. This is a picture of a {bird}."
            for place, bird in product(["wood", "port"], ["landbird", "waterbird"])
        ),
        *(
            f"A photo of a {person}. A photo of a celebrity with {hair} hair."
            for person, hair in product(["woman", "man"], ["blond", "dark"])
        ),
    }


@pytest.mark.usefixtures("benchmarks")
@pytest.mark.slow
def test_an_encoder_is_asked_exactly_the_authors_strings(orch, tmp_path):
    (tmp_path / "logger.py").write_text(LOGGING_ENCODER)
    sweep, log = shutil.copy(PAPER, tmp_path), tmp_path / "asked.txt"
    model = f"models.clip-l={{encoder: 'logger:Logging', options: {{log: {log}}}}}"
    done = orch("sweep", sweep, "--local", "--only", "model=clip-l", "--set", model)
    assert done.status == 0, done.err
    assert sorted(log.read_text().splitlines()) == sorted([*authors_prompts(), "a photo"])  # and its fingerprint
    # The other four models have not run, so no report lists them as if they had.
    brief, compared = (orch("report", *options).succeeded().out for options in ((), ("--against", "paper")))
    assert "5 methods with clip-l on MIT-States" in brief and "meru-b" not in (brief + compared).lower()
    assert f"{len(PUBLISHED.filter(model='clip-l'))} of the 829" in compared and "plug-in" in compared


@pytest.mark.usefixtures("benchmarks")
@pytest.mark.slow
def test_the_paper_runs_on_miniature_data_and_models(orch, tmp_path, tiny_talk2dino):
    write_open_clip(tmp_path / "clip", quick_gelu=True, vision_cfg=VISION | {"image_size": 224, "patch_size": 56})
    changes = ["clip-l.name=clip", "clip-l.pretrained=clip/open_clip_model.safetensors"]
    changes += [f"dinov2-l.{key}={tiny_talk2dino[key]}" for key in ("name", "projection", "text_name")]
    for seed, name in enumerate(("clip-b", "meru-b", "hycoclip-b")):
        changes.append(f"{name}.checkpoint={write_meru(tmp_path / f'{name}.pth', seed > 0, seed, side=14).name}")
    done = orch("sweep", PAPER, "--local", *(part for change in changes for part in ("--set", f"models.{change}")))
    assert done.status == 0, done.err

    ours = metrics_of(tmp_path, "paper").filter(pl.col("value").is_not_null())
    assert PUBLISHED.join(ours, on=[*KEYS, "metric"], how="anti", nulls_equal=True).is_empty()
    assert not record_of(tmp_path, "paper")["left_out"]

    def report(*options):
        return pl.read_csv(
            orch("report", "--format", "csv", *options).succeeded().out.encode(), infer_schema_length=None
        )

    def numbered(rows):
        return rows.with_columns(pl.col("table").str.extract(r"^Table (\d)").cast(int))

    assert PUBLISHED.join(numbered(report()), on=["table", *KEYS, "metric"], how="anti", nulls_equal=True).is_empty()
    beside = numbered(report("--against", "paper", "--decimals", 6)).filter(
        pl.col("base_point").fill_null("weighted") == "weighted"
    )
    both = PUBLISHED.join(beside, on=["table", *KEYS, "metric"], nulls_equal=True, suffix="_ours")
    assert len(both) == 829 and (both["value"] - both["paper"]).abs().max() < 1e-6
    assert (both["value_ours"] - both["paper"] - both["difference"]).abs().max() < 1e-5
    assert set(both.filter(pl.col("notes").str.contains("true label"))["model"]) == {"dinov2-l"}
    assert set(both.filter(pl.col("notes").str.contains("base point"))["method"]) == {"gde_pair", "gde_prim", None}
    assert set(both.filter(pl.col("notes").str.contains("rounding"))["metric"]) == {"mi_obj_pair", "mi_attr_pair"}
    text = " ".join(orch("report", "--against", "paper").succeeded().out.split())
    assert "829 of the 829" in text and "This copy of MIT-States has other" in text and "squashes" not in text
    assert "prompts are not" not in text
    assert len(ours.filter(metric="variance_obj_intrinsic")) == 40 and "authors" in set(ours["base_point"])
    assert all(claim in orch("report", "--format", "latex").succeeded().out for claim in ("DINOv2", "Weighted prim"))
    first, third = re.findall(r"(?m)^orch (table (?:.*\\\n)*.*)", (ROOT / "docs/paper.md").read_text())
    for number, command in ((1, first), (3, third)):
        assert orch(*shlex.split(command.replace("\\\n", " "))).status == 0
        table = (tmp_path / f"table{number}.tex").read_text()
        assert len(re.findall(r"\d\.\d", table)) == len(PUBLISHED.filter(table=number)) and "HyCoCLIP-B" in table
    radii = pl.read_parquet(tmp_path / "results/paper/radii.parquet").filter(
        experiment="radii", model="meru-b", dataset="vaw-czsl"
    )
    mean = ours.filter(cell=radii["cell"][0], experiment="radii", metric="radius_obj")["value"].item()
    assert radii.filter(kind="obj")["name"].to_list() == VOCABULARIES["vaw-czsl"][1]
    assert radii.filter(kind="obj")["radius"].mean() == pytest.approx(mean)
