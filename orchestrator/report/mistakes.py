"""Says why a result is wrong: what it confuses, where it differs from a rival, and its surest mistakes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from orchestrator.report.document import Column, Entry, Point, Section, Table
from orchestrator.report.labels import PLACE, phrases, place_of
from orchestrator.runs.predictions import predictions_of
from orchestrator.runs.scores import Score, leaders
from tasks.errors import InputError

# The columns of the CSV file, in which each kind of table fills some.
COLUMNS = ("table", "dataset", "task", "world", "result", "rival", "image", "attr", "obj", "seen")
COLUMNS += ("predicted_attr", "predicted_obj", "images", "of", "gained", "lost", "lead")  # type: ignore[assignment]

_REPORTED_ROWS = 5
_NOUNS = {("attr",): "attributes", ("obj",): "objects", ("attr", "obj"): "pairs"}


class Mistakes:
    """The mistakes of one result. A mean over splits or seeds is represented by the first of those.

    Attributes:
        name: What the tables call the result.
        score: The single score whose outcomes are read.
        images: A row for each test image. Its `taken_` columns have the predictions, with the chosen bias if any.
    """

    def __init__(self, score: Score, name: str) -> None:
        self.score = single = (score.seeds or [score])[0]
        self.name = f"{name}, the first of {len(score.seeds)} splits or seeds" if score.seeds else name
        self._kinds = ("attr", "obj") if score.task.predicts_pairs else ("obj",)
        run, place = single.run, single.key(("model", "dataset", "task"))
        images = predictions_of(run, *place, single.outcomes, single["split_seed"])  # type: ignore[call-arg]
        bias = run.outcome(single.outcomes, "bias")
        self._has_bias = bias is not None and not np.isnan(bias)
        source = "calibrated" if self._has_bias else "predicted"
        self.images = images.with_columns(
            *(pl.col(f"{source}_{kind}").alias(f"taken_{kind}") for kind in self._kinds),
            right=pl.all_horizontal(pl.col(f"{source}_{kind}").eq_missing(pl.col(kind)) for kind in self._kinds),
            lead=pl.Series(run.outcome(single.outcomes, "lead")).cast(pl.Float64),
        )

    @property
    def title(self) -> str:
        return f"{place_of(*self.score.key(PLACE))}: {self.name}"

    @property
    def _bias_words(self) -> str:
        return "" if len(self._kinds) == 1 else "with the chosen bias" if self._has_bias else "with no bias"

    def confusions(self, top: int) -> Iterator[Table]:
        """Yield a table of the most frequent confusions of attributes, of objects and of pairs."""
        for kinds in (kinds for kinds in _NOUNS if set(kinds) <= set(self._kinds)):
            taken = [f"taken_{kind}" for kind in kinds]
            is_wrong = pl.any_horizontal(pl.col(kind).ne_missing(pl.col(f"taken_{kind}")) for kind in kinds)
            counts = self.images.with_columns(of=pl.len().over(kinds)).filter(is_wrong).group_by(*kinds, *taken, "of")
            found = counts.len("images").sort(-pl.col("images").cast(pl.Int64), "of", *kinds, *taken).head(top)
            records = found.rename({f"taken_{kind}": f"predicted_{kind}" for kind in kinds}).to_dicts()
            rows = [
                (
                    [_words(row, ""), _words(row, "predicted_")],
                    [row["images"], f"{100 * row['images'] / row['of']:.0f}"],
                )
                for row in records
            ]
            headings, columns = ["true", "taken for"], ["images", "% of the true"]
            yield self._table(f"Confused {_NOUNS[kinds]}", self._bias_words, headings, columns, rows, records)

    def changes(self, rival: "Mistakes", top: int) -> Iterator[Table]:
        """Yield the pairs on which this result gains the most images against a rival, and those where it loses most."""
        ours, theirs = pl.col("right"), rival.images["right"]
        pairs = self.images.with_columns(gained=ours & ~theirs, lost=~ours & theirs).group_by("attr", "obj", "seen")
        counts = pairs.agg(pl.col("gained", "lost").sum().cast(pl.Int64), of=pl.len())
        about = ", ".join(filter(None, [f"against {rival.name}", self._bias_words]))
        if rival._bias_words != self._bias_words:
            about += f"; that one {rival._bias_words}"
        for title, sign in (("Gains", 1), ("Losses", -1)):
            net = sign * (pl.col("gained") - pl.col("lost"))
            records = counts.filter(net > 0).sort(-net, "attr", "obj").head(top).with_columns(rival=pl.lit(rival.name))
            rows = [
                ([_words(row, ""), "seen" if row["seen"] else "unseen"], [row["of"], row["gained"], row["lost"]])
                for row in records.to_dicts()
            ]
            yield self._table(title, about, ["pair", ""], ["images", "gained", "lost"], rows, records.to_dicts())

    def surest(self, top: int) -> list[dict[str, Any]]:
        """Return the images whose prediction with no bias is furthest ahead of their true label, if that competes."""
        wrong = self.images.filter(pl.col("lead") > 0, pl.col("lead").is_finite())
        columns = ("image", "attr", "obj", "seen", *(f"predicted_{kind}" for kind in self._kinds), "lead")
        return wrong.sort("lead", descending=True, maintain_order=True).head(top).select(columns).to_dicts()

    def surest_table(self, top: int) -> Table:
        records = self.surest(top)
        rows = [([row["image"], _words(row, ""), _words(row, "predicted_")], [f"{row['lead']:.3g}"]) for row in records]
        return self._table("Surest mistakes", "with no bias", ["image", "true", "taken for"], ["lead"], rows, records)

    def _table(
        self,
        title: str,
        about: str,
        headings: Sequence[str],
        columns: Sequence[str],
        rows: Sequence[tuple[list[str], list[Any]]],
        records: Sequence[Mapping[str, Any]],
    ) -> Table:
        shared = {"table": title, "result": self.name} | {name: self.score[name] for name in PLACE}
        entries = [(labels, [Entry(str(value)) for value in values]) for labels, values in rows]
        described = [shared | dict(record) for record in records]
        return Table(
            title, about, headings, list(map(Column, columns)), entries, described, is_ranking=True, is_headed=True
        )

    def section(self, rival: "Mistakes | None", top: int, *more: Table) -> Section:
        """Return the section with the result's confusions, its differences from any rival, and `more`."""
        tables = [*self.confusions(top), *(self.changes(rival, top) if rival else ()), *more]
        wrong = len(self.images) - int(self.images["right"].sum())
        point = Point(f"{wrong:,} of {len(self.images):,} test images are wrong {self._bias_words}".strip())
        return Section(f"Mistakes on {self.title}", [point], [table for table in tables if table.rows])


def best_mistakes(scores: Sequence[Score], rivals: Sequence[Score]) -> Iterator[tuple[Mistakes, Mistakes | None]]:
    """Yield the mistakes of the best score of each dataset, task and world, and those of the best other of `rivals`.

    Only a rival with the same test images counts.
    """
    others = leaders(rivals, PLACE)
    for place, (best, *_) in leaders(scores, PLACE).items():
        comparable = (
            s for s in others.get(place, ()) if s.identity != best.identity and s.test_images == best.test_images
        )
        rival, names = next(comparable, None), phrases(list(dict.fromkeys([best, *others.get(place, ())])))
        yield Mistakes(best, names[best]), Mistakes(rival, names[rival]) if rival else None


def mistakes_sections(scores: Sequence[Score]) -> list[Section]:
    """Return a report's sections on each best result, against the next. There are none if outcomes are missing."""
    try:
        return [best.section(rival, _REPORTED_ROWS) for best, rival in best_mistakes(scores, scores)]
    except InputError:
        return []


def _words(row: Mapping[str, Any], prefix: str) -> str:
    return " ".join(filter(None, (row.get(prefix + kind) for kind in ("attr", "obj")))) or "nothing"
