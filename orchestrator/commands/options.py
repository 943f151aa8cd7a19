"""The arguments and options that several commands share."""

import math
from pathlib import Path
from typing import Annotated

import typer

SweepFile = Annotated[str, typer.Argument(metavar="FILE", help="The sweep file.", show_default=False)]
SweepOrRun = Annotated[
    str, typer.Argument(metavar="FILE", help="The sweep file, or the folder of a run.", show_default=False)
]
Results = Annotated[
    Path,
    typer.Option(
        metavar="DIR", callback=lambda path: path.expanduser(), help="The folder that holds a folder for each run."
    ),
]
CacheFolder = Annotated[
    str | None,
    typer.Option("--cache", metavar="DIR", help="The cache's folder.  [default: $ORCH_CACHE, or the user's cache]"),
]
Only = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=A,B", help="Keep only these models, datasets, experiments, ... May be repeated."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Change a value of the file, as in models.m.name=x. May be repeated."
    ),
]
Local = Annotated[bool, typer.Option("--local", help="Run on this machine, whatever names a cluster.")]
Address = Annotated[
    str | None, typer.Option(metavar="A", help="A dashboard's http://HOST:8265, or a Ray to join: HOST:6379 or auto.")
]
Cluster = Annotated[Path | None, typer.Option(metavar="FILE", help="The file with which `ray up` started the cluster.")]
Cpu = Annotated[bool, typer.Option("--cpu", help="Use no GPU, and wait for none.")]
GpuWait = Annotated[float, typer.Option(metavar="SECONDS", min=0, help="How long to wait on a cluster with no GPU.")]
EncoderTimeout = Annotated[
    float, typer.Option(metavar="SECONDS", min=0.001, help="How long an encoder may take to load, or for one batch.")
]
JobName = Annotated[
    str | None, typer.Argument(metavar="[JOB]", help="A job's id, or a sweep's name.  [default: the running or latest]")
]
RunName = Annotated[str | None, typer.Argument(metavar="[RUN]", help="A run's folder or name.  [default: the latest]")]
FittedFile = Annotated[Path, typer.Argument(metavar="MODEL", help="A file of `orch fit`.", show_default=False)]
Images = Annotated[list[Path], typer.Argument(metavar="IMAGES...", help="Files, folders, or .npz files of embeddings.")]


def _finite(bias: float | None) -> float | None:
    if bias is not None and not math.isfinite(bias):
        raise typer.BadParameter(f"{bias} is not a finite number.")
    return bias


Bias = Annotated[
    float | None,
    typer.Option(
        metavar="B", callback=_finite, help="What to add to unseen pairs' scores.  [default: the calibrated bias]"
    ),
]
EncoderOverrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the encoder, such as a path.")
]
Plugins = Annotated[Path | None, typer.Option(metavar="DIR", help="The folder of the plug-ins' code, which you trust.")]
Experiments = Annotated[list[str] | None, typer.Option(metavar="A,B", help="Show only these experiments.")]
Intervals = Annotated[bool, typer.Option("--intervals", help="Show each number's 95% interval.")]
Decimals = Annotated[int, typer.Option(metavar="N", min=0, max=15, help="How many decimals to show.")]
SameModel = Annotated[
    bool, typer.Option("--same-model", help="Use a file of embeddings even if they look unlike the training vectors.")
]


def filters(only: list[str] | None, experiments: list[str] | None) -> list[str]:
    """Return the filters of `--only`, followed by those that `--experiment` stands for."""
    return [*(only or ()), *(f"experiment={names}" for names in experiments or ())]


def listed(options: list[str] | None) -> list[str]:
    """Return the names that a repeated option gives, each of which may list several with commas."""
    return [name.strip() for option in options or () for name in option.split(",")]
