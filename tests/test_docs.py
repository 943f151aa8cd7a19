"""Every example in the README and the manual, in one folder, in the order in which a reader meets them.

A block that starts with a comment such as `# study.yaml` is saved under that name. Python blocks and `orch` commands
are run, and YAML blocks are planned. Commands for a cluster are only parsed here; `tests/isolated` has a cluster.
"""

import re
import shlex
import subprocess

import pytest
import typer.main
import yaml

from orchestrator.cli import make_app
from tests.support.command import ROOT
from tests.support.synthetic import make_labels, write_image, write_images, write_sweep

MANUAL = [ROOT / link for link in re.findall(r"(?m)^\| \[.*?\]\((.*?)\)", (ROOT / "README.md").read_text())]
PAGES = [ROOT / "README.md", *MANUAL]


def as_sweep(fragment):
    """The keys of a whole sweep around a few entries, or a few keys of one."""
    first = next(iter(fragment.values()))
    if fragment.keys() & {"models", "experiments"}:
        return fragment
    if "preprocess" in fragment:
        return {"models": {"m": {"encoder": "transformers", "name": "./m", **fragment}}}
    for section, key in (("models", "encoder"), ("datasets", "format")):
        if isinstance(first, dict) and key in first:
            return {section: fragment}
    return {"experiments": {"main": fragment}}


def parse(arguments):
    command = typer.main.get_command(make_app())
    while hasattr(command, "commands") and arguments and arguments[0] in command.commands:
        command, arguments = command.commands[arguments[0]], arguments[1:]
    command.make_context("orch", list(arguments))


@pytest.mark.download
@pytest.mark.slow
def test_the_examples(orch, tmp_path, monkeypatch):
    # These few stand in for the tutorial's drawings, which tests/test_wheel.py uses.
    write_images(tmp_path / "shapes", make_labels(attrs=4, objs=4, most=3))
    write_image(tmp_path / "shapes/new/0.jpg", 0)
    monkeypatch.setenv("ORCH_DATA", "data")
    monkeypatch.syspath_prepend(tmp_path)
    for page in PAGES:
        names = {}
        for kind, text in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text()):
            if saved := re.match(r"# (\w+\.(py|yaml))", text):
                (tmp_path / saved[1]).write_text(text)
            if kind == "python":
                exec(compile(text, page.name, "exec"), names)
            elif kind == "yaml":
                done = orch("sweep", write_sweep(tmp_path, **as_sweep(yaml.safe_load(text))), "--dry-run")
                assert done.status == 0, (page.name, done.err)
            elif kind == "csv" and text.startswith("method"):
                (tmp_path / "papers.csv").write_text(text)
            elif kind == "csv":
                (tmp_path / "example.csv").write_text(text)
                assert (
                    orch("sweep", write_sweep(tmp_path), "--set", "datasets.toy.path=example.csv", "--dry-run").status
                    == 0
                )
            elif kind == "sh":
                subprocess.run(["bash", "-n"], input=text, text=True, check=True)
                for arguments in (
                    shlex.split(line, comments=True)
                    for line in re.findall(r"(?m)^ *orch (.*)", text.replace("\\\n", " "))
                ):
                    if "ray up" in text or "pip install" in text:  # tests/test_wheel.py installs
                        parse(arguments)
                    else:
                        done = orch(*arguments)
                        assert done.status == 0 and " 0 of this run" not in done.out, (page.name, arguments, done.err)
            else:
                assert kind == "text", page.name


def test_the_readme_lists_every_page_and_every_link_leads_somewhere():
    assert set(MANUAL) == set((ROOT / "docs").glob("*.md"))
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (
                anchor
            )
