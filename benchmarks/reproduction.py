"""Record a run of `sweeps/paper.yaml` beside the published figures: `results/reproduced.csv`, and a figure of it.

Figures that the file has already, and that the run did not select, are kept. So it can be filled a dataset at a time.
"""

import argparse
from functools import partial
from pathlib import Path

import polars as pl
from matplotlib.axes import Axes

import orchestrator
from orchestrator.report.figures import COLOURS, Chart, file_of
from orchestrator.report.paper import PublishedNumber, is_exchanged, matches, published_numbers
from orchestrator.runs.scores import Score, scores_of

ROOT = Path(__file__).parents[1]
EVIDENCE, FIGURE = ROOT / "results/reproduced.csv", ROOT / "docs/images/reproduction.png"
KEYS = ["table", "dataset", "model", "geometry", "weighting", "whitening", "method", "metric"]


def images_behind(score: Score, metric: str) -> int | None:
    """Return the number of test images of which a metric is a percentage, or None if it is no such share."""
    images = score.images()
    if metric == "worst_group_acc":
        groups = score.run.table("groups").filter(kind="pair", cell=score["cell"], method=score["method"])
        return groups.sort("accuracy")["count"][0]
    sizes = dict.fromkeys(("pair_acc", "attr_acc", "obj_acc", "avg_acc"), len(images))
    return (sizes | {"seen": images["seen"].sum(), "unseen": (~images["seen"]).sum()}).get(metric)


def value_if_exchanged(target: PublishedNumber) -> float | None:
    """Return the figure in the other of the two columns that Table 2 seems to exchange, or None for any other."""
    others = (each for each in published_numbers() if is_exchanged(each) and each.key[:-1] == target.key[:-1])
    return next(each.value for each in others if each != target) if is_exchanged(target) else None


def compared(run: orchestrator.Run, origin: dict[str, str]) -> pl.DataFrame:
    """Return a row for each published figure that the run has. The paper's count of images is the nearest one."""
    # A kept result is from an earlier run into the same folder, and so has another origin.
    found, rows = matches([score for score in scores_of(run) if score["status"] != "kept"]), []
    for target in published_numbers():
        if target.key in found and (ours := (score := found[target.key][0]).estimate(target.metric)):
            count = images_behind(score, target.metric)
            apart = count and round(ours.value * count / 100) - round(target.value * count / 100)
            numbers = {"paper": target.value, "ours": round(ours.value, 3), "images": count, "images_apart": apart}
            numbers["exchanged"] = value_if_exchanged(target)
            rows.append(dict(zip(KEYS, (target.table, *target.key[1:], target.metric), strict=True)) | numbers | origin)
    return pl.DataFrame(rows, infer_schema_length=None)


def plot(panel: Axes, is_difference: bool, evidence: pl.DataFrame) -> None:
    """Plot each accuracy, or its difference from the paper's, against the paper's."""
    groups = evidence.drop_nulls("method").partition_by("model", "dataset", as_dict=True)
    for colour, ((model, dataset), rows) in zip(COLOURS, groups.items(), strict=False):
        kinds = {"": (rows.filter(pl.col("exchanged").is_null()), "paper", {"color": colour, "alpha": 0.8})}
        if len(doubtful := rows.drop_nulls("exchanged")):
            kinds[", as printed"] = doubtful, "paper", {"color": colour, "marker": "x"}
            kinds[", if exchanged"] = doubtful, "exchanged", {"edgecolor": colour, "facecolor": "none", "marker": "s"}
        for words, (part, column, style) in kinds.items():
            heights = part["ours"] - part[column] if is_difference else part["ours"]
            panel.scatter(part[column], heights, 18, label=f"{model} on {dataset}{words}", **style)
    if is_difference:
        panel.axhspan(-0.5, 0.5, color="#eeeeee", zorder=0)
        panel.margins(y=0.3)
    else:
        panel.axline((0, 0), slope=1, color="#999999", linewidth=0.8, zorder=0)
    panel.set(xlabel="the paper (%)", ylabel="orch minus the paper (points)" if is_difference else "orch (%)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the run's folder")
    for name in (origin := ("commit", "machine", "command")):
        parser.add_argument(f"--{name}", required=True, help=f"the {name} that made the run")
    options = parser.parse_args()
    evidence = compared(orchestrator.load_run(options.run), {name: getattr(options, name) for name in origin})
    if EVIDENCE.exists():
        earlier = pl.read_csv(EVIDENCE, schema_overrides={"commit": pl.String})
        evidence = pl.concat([earlier, evidence], how="vertical_relaxed").unique(KEYS, keep="last", maintain_order=True)
    evidence.sort("table", maintain_order=True).write_csv(EVIDENCE)
    panels = {"": False, "The band is ±0.5 points": True}
    chart = Chart("reproduction", "orch against the paper", panels, partial(plot, evidence=evidence), size=(3.6, 2.7))
    FIGURE.write_bytes(file_of(chart.draw(), "png", dpi=130))
    print(f"{EVIDENCE} has {len(evidence)} figures.")


if __name__ == "__main__":
    main()
