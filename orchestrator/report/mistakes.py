"""Says why a result is wrong: what it confuses, where it differs from a rival, and its surest mistakes in pictures."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from orchestrator.cache.store import Cache
from orchestrator.planning.plan import Subject
from orchestrator.report.document import Entry, Point, Section, Table
from orchestrator.report.names import labels_of, place_name
from orchestrator.runs.files import KEY, TABLES, Run, has_bias, is_right, parquet, predictions_of, storable
from orchestrator.runs.scores import PLACE, Score, rankings, scores_of
from orchestrator.sources.base import Source
from orchestrator.sources.dataset import Dataset
from tasks.atomic import write_file
from tasks.errors import InputError
from tasks.images.decoding import BadImageError, thumbnail

# The columns of the CSV file, in which each kind of table fills some.
COLUMNS = (
    *("table", "dataset", "task", "world", "result", "rival", "image", "attr", "obj", "seen"),
    *("predicted_attr", "predicted_obj", "images", "of", "gained", "lost", "lead"),
)
_NOUNS = {("attr",): "attributes", ("obj",): "objects", ("attr", "obj"): "pairs"}
PICTURES = 12  # how many samples of a dataset, and how many mistakes of a result, a run keeps


class Mistakes:
    """The mistakes of one result. A mean over splits or seeds is represented by the first of those.

    Attributes:
        name: What the tables call the result.
        score: The single score whose outcomes are read.
        images: A row for each test image. It is `right` or not by the predictions with the chosen bias, if any.
    """

    def __init__(self, score: Score, name: str) -> None:
        self.score = first = score.parts[0]
        self.name = f"{name}, the first of {len(score.parts)} splits or seeds" if score.repeats else name
        self._kinds = ("attr", "obj") if score.task.predicts_pairs else ("obj",)
        self._taken = "calibrated" if has_bias(first.run, first.outcomes) else "predicted"
        bias = "with the chosen bias" if self._taken == "calibrated" else "with no bias"
        self._bias = bias if score.task.predicts_pairs else ""
        self.images = predictions_of(first.run, first.about, first.outcomes).with_columns(
            right=is_right(self._taken, *self._kinds),
            lead=pl.Series(first.run.outcome(first.outcomes, "lead")).cast(pl.Float64),
        )

    def section(self, rival: "Mistakes | None", top: int, pictures: Sequence[dict[str, Any]] | None = None) -> Section:
        """Return the confusions, the differences from any rival, and the surest mistakes or else their `pictures`."""
        tables = [*self._confusions(top), *(self._changes(rival, top) if rival else ())]
        if pictures is None:
            shown = {"image": "image", "true": _label(""), "taken for": _label("predicted_", self._kinds)}
            tables.append(self._table("Surest mistakes", "with no bias", self.surest(top), **shown, lead="lead"))
        wrong = f"{(~self.images['right']).sum():,} of {len(self.images):,} test images are wrong {self._bias}"
        point = Point(f"{self.name}: {wrong}".strip())
        tables = [table for table in tables if table.rows]
        return Section(f"Mistakes on {place_name(self.score)}", [point], tables, pictures=pictures or ())

    def pictures(self, top: int) -> list[dict[str, Any]]:
        """Return the surest mistakes, each with the `jpeg` of its thumbnail, or None if the run has none."""
        stored = self.score.run.table("pictures").filter(dataset=self.score["dataset"])
        thumbnails = dict(stored.select("image", "jpeg").rows())
        return [row | {"jpeg": thumbnails.get(row["image"])} for row in self.surest(top).to_dicts()]

    def surest(self, top: int) -> pl.DataFrame:
        """Return the images whose prediction with no bias is furthest ahead of their true label, if that competes."""
        wrong = self.images.with_row_index().filter(pl.col("lead") > 0, pl.col("lead").is_finite())
        return wrong.sort("lead", descending=True, maintain_order=True).head(top)

    def _confusions(self, top: int) -> Iterator[Table]:
        """Yield a table of the most frequent confusions of attributes, of objects and of pairs."""
        for kinds in (kinds for kinds in _NOUNS if set(kinds) <= set(self._kinds)):
            taken = {f"predicted_{kind}": pl.col(f"{self._taken}_{kind}") for kind in kinds}
            wrong = self.images.with_columns(**taken, of=pl.len().over(kinds)).filter(~is_right("predicted", *kinds))
            counts = wrong.group_by(*kinds, *taken, "of").len("images").sort("of", *kinds, *taken)
            found = counts.sort("images", descending=True, maintain_order=True).head(top)
            shown = {"true": _label("", kinds), "taken for": _label("predicted_", kinds), "images": pl.col("images")}
            shown["% of the true"] = (100 * pl.col("images") / pl.col("of")).round().cast(pl.Int64)
            yield self._table(f"Confused {_NOUNS[kinds]}", self._bias, found, **shown)

    def _changes(self, rival: "Mistakes", top: int) -> Iterator[Table]:
        """Yield the pairs on which this result gains the most images against a rival, and those where it loses most."""
        ours, theirs = pl.col("right"), rival.images["right"]
        pairs = self.images.with_columns(gained=ours & ~theirs, lost=~ours & theirs).group_by("attr", "obj", "seen")
        counts = pairs.agg(pl.col("gained", "lost").sum().cast(pl.Int64), of=pl.len(), rival=pl.lit(rival.name))
        about = ", ".join(filter(None, [f"against {rival.name}", self._bias]))
        about += "" if rival._bias == self._bias else f"; that one {rival._bias}"
        shown = {"pair": _label(""), "kind": pl.when("seen").then(pl.lit("seen")).otherwise(pl.lit("unseen"))}
        for title, sign in (("Gains", 1), ("Losses", -1)):
            net = sign * (pl.col("gained") - pl.col("lost"))
            found = counts.filter(net > 0).sort(-net, "attr", "obj").head(top)
            yield self._table(title, about, found, **shown, images="of", gained="gained", lost="lost")

    def _table(self, title: str, about: str, records: pl.DataFrame, /, **shown: Any) -> Table:
        """Return a table whose columns are the `shown` expressions of some records."""

        def cell(value: str | float) -> str | Entry:
            return value if isinstance(value, str) else Entry(format(value, ".3g" if isinstance(value, float) else ""))

        rows = [{name: cell(value) for name, value in row.items()} for row in records.select(**shown).to_dicts()]
        shared = {"table": title, "result": self.name} | {name: self.score[name] for name in PLACE}
        return replace(Table.of(title, about, rows), records=[shared | record for record in records.to_dicts()])


def _label(prefix: str, kinds: Sequence[str] = ("attr", "obj")) -> pl.Expr:
    """Join an image's true or predicted labels into words."""
    return pl.concat_str([prefix + kind for kind in kinds], separator=" ", ignore_nulls=True).replace("", "nothing")


def best_mistakes(scores: Sequence[Score], rivals: Sequence[Score]) -> Iterator[tuple[Mistakes, Mistakes | None]]:
    """Yield the mistakes of the best score of each dataset, task and world, and those of the best other of `rivals`.

    Only a rival with the same test images counts.
    """
    candidates = {order[0].key(PLACE): order for order in rankings(rivals)}
    for best, *_ in rankings(scores):
        others = [score for score in candidates.get(best.key(PLACE), ()) if score.key(KEY) != best.key(KEY)]
        rival = next((score for score in others if score.test_images == best.test_images), None)
        labels = labels_of([best, *others])
        yield Mistakes(best, str(labels[best])), Mistakes(rival, str(labels[rival])) if rival else None


def save_pictures(run: Run, sources: Mapping[Subject, Source], cache: Cache) -> None:
    """Write `pictures.parquet`: samples of each dataset, and the surest mistakes of each model's best result.

    For a dataset that this run did not load, the earlier samples are kept. So are the earlier mistakes, as long as
    their result is still the best.
    """
    datasets, earlier = {name: source.dataset for (_, name), source in sources.items()}, run.table("pictures")
    rows = [row for dataset in datasets.values() for row in _samples(dataset, cache)]
    rows += earlier.filter(pl.col("outcomes").is_null(), ~pl.col("dataset").is_in(list(datasets))).to_dicts()
    for best in (order[0].parts[0] for order in rankings(scores_of(run), ("model", "dataset", "task"))):
        if source := sources.get((best["model"], best["dataset"])):
            dataset = source.dataset.at(best["split_seed"])
            with suppress(InputError):  # the run lacks its outcomes
                for row in Mistakes(best, "").surest(PICTURES).to_dicts():
                    jpeg = picture_of(dataset, dataset.labels.rows("test")[row["index"]], cache)
                    rows.append(row | {"dataset": dataset.name, "outcomes": best.outcomes, "jpeg": jpeg})
        elif best.outcomes:
            rows += earlier.filter(dataset=best["dataset"], outcomes=best.outcomes).to_dicts()
    frame = pl.DataFrame(rows, TABLES["pictures"]).drop_nulls("jpeg")
    write_file(run.folder / "pictures.parquet", parquet(frame.unique(maintain_order=True)))


def _samples(dataset: Dataset, cache: Cache) -> Iterator[dict[str, Any]]:
    """Yield a picture of a random training image for each of up to `PICTURES` pairs."""
    rows = np.random.RandomState(0).permutation(dataset.labels.rows("train"))
    firsts = rows[np.sort(np.unique(dataset.labels.pairs[rows], return_index=True)[1])[:PICTURES]]
    for row in sorted(firsts, key=lambda row: dataset.labels.pairs[row]):
        attr, obj = map(storable, dataset.labels.names_of(dataset.labels.pairs[row]))
        image, jpeg = storable(dataset.manifest.images[row]), picture_of(dataset, row, cache)
        yield {"dataset": dataset.name, "image": image, "attr": attr, "obj": obj, "jpeg": jpeg}


def picture_of(dataset: Dataset, row: int, cache: Cache) -> bytes | None:
    """Return an image's thumbnail as a JPEG file, or None if the image cannot be read."""
    if (found := dataset.image(row)) is None:
        return None
    try:
        return cache.thumbnail(found[0], lambda: thumbnail(found[1]()))
    except (BadImageError, InputError, OSError):
        return None
