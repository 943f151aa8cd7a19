"""Whether one split's interval holds the mean over many splits, and how often a winner is named where there is none.

Give it a table of labels and a file of their embeddings. With neither, it measures false winners on planted data.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import orchestrator
from orchestrator.report.verdicts import winner
from orchestrator.runs.scores import grouped, scores_of

SPLITS, PLANTED_STUDIES = 20, 100
METHODS = ["gde_pair", "int_prim", "gls_pair", "ridge_probe"]
METRICS = ["seen", "unseen", "hm_exact", "auc_exact", "hm_val"]


def coverage(labels: Path, embeddings: Path, folder: Path) -> None:
    """Print each metric's share of intervals that hold their method's mean, their mean width, and the spread."""
    sweep = {
        "name": "splits",
        "models": {"model": {"encoder": "precomputed", "path": str(embeddings.absolute())}},
        "datasets": {
            "data": {"format": "table", "path": str(labels.absolute()), "resplit": True, "seed": list(range(SPLITS))}
        },
        "experiments": {"main": {"methods": METHODS}},
    }
    rows = orchestrator.run_sweep(sweep, results=folder, cache=folder / "cache", quiet=True)
    rows = rows.filter(pl.col("metric").is_in(METRICS)).with_columns(mean=pl.mean("value").over("metric", "method"))
    by_method = rows.group_by("metric", "method", maintain_order=True).agg(
        held=100 * pl.col("mean").is_between("low", "high").mean(),
        width=(pl.col("high") - pl.col("low")).mean(),
        sd=pl.std("value"),
        mean=pl.mean("value"),
    )
    summary = by_method.group_by("metric", maintain_order=True).agg(
        pl.mean("held"), pl.min("held").alias("by the worst method"), pl.mean("width"), pl.mean("sd")
    )
    with pl.Config(float_precision=1, tbl_hide_column_data_types=True, tbl_hide_dataframe_shape=True):
        print(summary, by_method.filter(metric="hm_exact"), sep="\n")


def plant(folder: Path, studies: int, concepts: int = 8, images: int = 12, width: int = 24) -> dict[str, object]:
    """Write datasets on which two models are equally good, though each finds some pairs easier. Return their sweep."""
    attrs, objs = np.divmod(np.arange(concepts**2).repeat(images), concepts)
    names = [f"{row}.png" for row in range(len(attrs))]
    pl.DataFrame({"image": names, "attr": attrs, "obj": objs}).write_csv(folder / "labels.csv")
    for study, model in np.ndindex(studies, 2):
        random = np.random.default_rng([study, model])
        of_pairs = 0.25 * random.normal(size=(concepts, concepts, width))
        vectors = np.eye(width)[attrs] + np.eye(width)[concepts + objs] + of_pairs[attrs, objs]
        vectors += 0.2 * random.normal(size=vectors.shape)
        np.savez(folder / f"study{study}-{model}.npz", images=names, image_embeddings=vectors.astype(np.float32))
    stored = {"encoder": "precomputed", "geometry": "euclidean"}
    table = {"format": "table", "path": str(folder / "labels.csv")}
    return {
        "name": "planted",
        "models": {f"m{model}": stored | {"path": str(folder / f"{{dataset}}-{model}.npz")} for model in range(2)},
        "datasets": {f"study{study}": table | {"seed": study} for study in range(studies)},
        "experiments": {"main": {"methods": "gde_pair"}},
    }


def false_winners(folder: Path, studies: int) -> int:
    """Return in how many of the planted studies one of the two models is significantly ahead."""
    orchestrator.run_sweep(plant(folder, studies), results=folder, cache=folder / "cache", quiet=True)
    contests = grouped(scores_of(orchestrator.load_run(folder / "planted"), apart=["split_seed"]), ["dataset"])
    return sum(winner(scores, "hm_exact") is not None for scores in contests.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path, nargs="?")
    parser.add_argument("embeddings", type=Path, nargs="?")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.embeddings:
            coverage(options.labels, options.embeddings, Path(folder))
        else:
            print(f"A winner is named in {false_winners(Path(folder), PLANTED_STUDIES)} of {PLANTED_STUDIES} studies.")


if __name__ == "__main__":
    main()
