from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.sweepfile.load import load_sweep
from tasks.errors import InputError

PLAIN = """\
models:
  m: {encoder: precomputed, path: m.npz}
datasets:
  d: {format: table, path: labels.csv}
experiments:
  main:
    weighting: [alignment]
    whitening: [none]
    temperature: 0.01
"""


def load(folder, content):
    path = folder / "study.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_sweep(path)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.replace("0.01", "1e-2"),
        PLAIN.replace("0.01", "['0.01', .01]"),
        PLAIN.replace("[none]", "no"),
        PLAIN.replace("[alignment]", "Alignment"),
        PLAIN.replace("  ", "\t"),
        PLAIN.replace("    whitening", "\twhitening"),
        PLAIN.replace("  ", "\xa0\xa0"),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        f"---\n# é\n{PLAIN}    world:\n...\n".encode("cp1252"),
        PLAIN.replace("    temperature: 0.01", "    <<: {temperature: 0.01, whitening: paper}"),
    ],
)
def test_a_sweep_file_as_people_save_it(tmp_path, content):
    assert load(tmp_path, content).model_dump() == load(tmp_path, PLAIN).model_dump()


def test_paths_are_relative_to_the_file_and_variables_expand(tmp_path, monkeypatch):
    def path_of(text):
        return load(tmp_path, PLAIN.replace("labels.csv", f'"{text}"')).datasets["d"].path

    monkeypatch.setenv("WHERE", "/data")
    assert load(tmp_path, PLAIN).name == "study"
    assert path_of("a/b.csv") == tmp_path / "a/b.csv"
    assert path_of("~/b.csv") == Path.home() / "b.csv"
    assert path_of("${WHERE:-x}/b.csv") == Path("/data/b.csv")
    assert path_of("${ORCH_DATA:-../x}/b.csv") == tmp_path / "../x/b.csv"


def test_the_most_specific_prompt_wins(tmp_path):
    text = PLAIN.replace("labels.csv", "l.csv, prompts: {attr: 'd {attr}', obj: 'd {obj}'}")
    text += "    prompts: {obj: 'e {obj}'}\nprompts: {pair: 's {attr} {obj}', attr: 's {attr}'}\n"
    prompts = load(tmp_path, text).prompts_for("main", "d")
    assert (prompts.pair, prompts.attr, prompts.obj) == ("s {attr} {obj}", "d {attr}", "e {obj}")


@given(
    name=st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1)
    | st.sampled_from(["no", "007", "1e3", "null"])
)
def test_a_name_is_any_text(tmp_path_factory, name):
    data = yaml.safe_load(PLAIN)
    data["models"], data["experiments"]["main"]["models"] = {name: data["models"]["m"]}, [name]
    sweep = load(tmp_path_factory.mktemp("sweep"), yaml.safe_dump(data, allow_unicode=True))
    assert sweep.subjects("main") == [(name, "d")]


@given(start=st.integers(0, len(PLAIN)), length=st.integers(0, 12), noise=st.text("{}[]:,-&*!'\"\n\t #|x1", max_size=4))
def test_any_damage_gives_a_sweep_or_a_message_that_names_the_file(tmp_path_factory, start, length, noise):
    try:
        assert load(tmp_path_factory.mktemp("sweep"), PLAIN[:start] + noise + PLAIN[start + length :]).models
    except InputError as error:
        assert "study.yaml" in str(error)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (PLAIN, "", "not a sweep"),
        ("[none]", "[none", "line 9: broken YAML"),
        ("weighting", "weigthing", "line 7.*unknown key 'weigthing'. Did you mean 'weighting'"),
        ("encoder", "encodr", "line 2.*Did you mean 'encoder'"),
        ("whitening", "weighting", "line 8.*duplicate key 'weighting', first given on line 7"),
        ("alignment", "aligned", "line 7.*Did you mean 'alignment'"),
        ("    temperature: 0.01", "\ttemperature:", "line 9: broken YAML.*Indent with spaces"),
        ("0.01", "{tune: [0.1, -1]}", "line 9.*greater than 0"),
        ("0.01", "{tuen: [0.1]}", "line 9.*Did you mean 'tune'"),
        ("0.01", "{tune: {low: 0.1, high: 0.3}}", "line 9.*needs `samples`"),
        ("0.01", "{tune: {low: 0.3, high: 0.1, samples: 3}}", "line 9.*less than `high`"),
        ("[none]", "[]", "line 8.*the list is empty"),
        ("0.01", "0", "line 9.*greater than 0"),
        ("0.01", "nan", "line 9.*finite"),
        ("0.01", "0,01", "line 9.*expected a number"),
        ("temperature: 0.01", "models: [mm]", "line 9.*'mm' is not one of the sweep's models. Did you mean 'm'"),
        (", path: m.npz", "", "line 2.*the key 'path' is missing"),
        ("m.npz", "m.npz, geometry: spherical, curvature: 1", "line 2.*curvature"),
        ("labels.csv", '"${ORCH_DATA}/l.csv"', "line 4.*ORCH_DATA is not set"),
        ("labels.csv", "${ORCH_DATA}/l.csv", "line 4.*Put quotes around"),
        ("temperature: 0.01", "prompts: {pair: 'a {attribute}'}", "line 9.*must hold {attr} and {obj}"),
        ("0.01", "!!python/object/apply:os.getcwd []", "line 9.*tag"),
        ("[none]", "&a [*a]", "alias"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, old, new, message):
    with pytest.raises(InputError, match=f"study.yaml.*{message}"):
        load(tmp_path, PLAIN.replace(old, new))


def test_a_range_to_tune(tmp_path):
    sweep = load(tmp_path, PLAIN.replace("0.01", "{tune: {min: 1e-3, max: 1, samples: 4, scale: log}}"))
    assert sweep.experiments["main"].temperature[0].tune == (0.001, 0.01, 0.1, 1)


def test_values_from_the_command_line(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    (tmp_path / "here" / "mine.csv").touch()
    monkeypatch.chdir(tmp_path / "here")
    load(tmp_path, PLAIN.replace("  m:", "  v1.5:"))
    options = ["models.v1.5.path={dataset}/a=b.npz", "datasets.d.path=mine.csv", "prompts.obj={obj}", "name=007"]
    sweep = load_sweep(
        tmp_path / "study.yaml", [*options, "experiments.main.world=[open, closed]", "experiments.main.weighting="]
    )
    assert (sweep.models["v1.5"].path, sweep.datasets["d"].path) == (
        tmp_path / "{dataset}/a=b.npz",
        tmp_path / "here/mine.csv",
    )
    assert (sweep.prompts.obj, sweep.name) == ("{obj}", "007")
    assert (sweep.experiments["main"].world, sweep.experiments["main"].weighting) == (("open", "closed"), None)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("name", "expected KEY=VALUE"),
        ("models.mm.path=x", "Did you mean 'm'"),
        ("models.m.pth=x", "Did you mean 'path'"),
        ("promts.obj=x", "Did you mean 'prompts'"),
        ("experiments.main.temperature=hot", "expected a number"),
    ],
)
def test_a_mistake_on_the_command_line_names_its_option(tmp_path, option, message):
    load(tmp_path, PLAIN)
    with pytest.raises(InputError, match=f"^--set {option}: .*{message}"):
        load_sweep(tmp_path / "study.yaml", [option])


def test_how_labels_are_spelled_is_merged_key_by_key(tmp_path):
    text = PLAIN.replace("labels.csv", "l.csv, prompts: {in_pairs: {phrases: {x: ex}}, dots: keep}")
    text += (
        "prompts: {in_pairs: {underscores: keep, phrases: {y: why}}, in_concepts: {capitals: keep}, phrases: {x: X}}"
    )
    prompts = load(tmp_path, text).prompts_for("main", "d")
    assert prompts.words("pair", ["A.b_c", "x", "y"]) == ["a.b_c", "ex", "why"]
    assert prompts.words("obj", ["A.b_c", "x", "y"]) == ["A.b c", "X", "y"]
