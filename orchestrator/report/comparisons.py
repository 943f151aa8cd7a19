"""Sets a run's results against others: those of another run, the paper's, or its own against one of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from orchestrator.report.document import SIGNIFICANT, Digits, Number, Point, Section, Table, number_of, pivot
from orchestrator.report.names import LABEL_HEADINGS, labels_of, place_name, shown_metrics, world_name, written
from orchestrator.report.paper import TITLES, PublishedNumber, differences, doubts, matches, published_numbers
from orchestrator.report.verdicts import intervals_note, tally, verdict
from orchestrator.runs.files import Run
from orchestrator.runs.scores import PLACE, Estimate, Score, distinct, grouped, mean_of, scores_of, settings_of
from tasks.errors import InputError, counted, suggest
from tasks.study.axes import CATEGORIES, REPEATS, TUNABLE
from tasks.study.methods import OPTION

# The entry of a sweep file whose `seed` a score has, if that entry lists no seeds.
_SEEDED = {"split_seed": "dataset", "method_seed": "method"}


class Comparison(NamedTuple):
    """One metric of one score, the `other` number that it is compared with, and `reasons` why they may differ."""

    score: Score
    metric: str
    other: Number
    difference: Estimate | None
    reasons: Sequence[str] = ()

    def shown(self) -> Number:
        """Return the difference as a number for a table."""
        found = dict(zip(Estimate._fields, self.difference or [None] * 3, strict=True))
        mark = "differs" if self.difference and self.difference.sign else ""
        return self.other | found | {"spread": None, "status": "done", "mark": mark, "is_difference": True}

    def record(self, other: str) -> Number:
        """Return the comparison as a CSV row. `other` names the column that holds the other number."""
        names = ("difference", "difference_low", "difference_high")
        found = dict(zip(names, self.difference or [None] * 3, strict=True)) | {"notes": " ".join(self.reasons)}
        return number_of(self.score, self.metric) | {other: self.other["value"]} | found


def _side_by_side(title: str, other: str, parts: Mapping[str, Sequence[Comparison]], digits: Digits) -> Section:
    """Return a table for each of the `parts`: our numbers, the `other` ones and the differences, with footnotes."""
    tables, notes = [], dict[str, int]()
    for name, compared in parts.items():
        labels, cited, numbers = labels_of(list(dict.fromkeys(c.score for c in compared))), dict[Score, set[int]](), []
        for each in compared:
            cited.setdefault(each.score, set()).update(notes.setdefault(why, len(notes) + 1) for why in each.reasons)
        for each in compared:
            row = labels[each.score]._asdict() | {"notes": ",".join(map(str, sorted(cited[each.score])))}
            sides = {"ours": number_of(each.score, each.metric), other: each.other, "diff": each.shown()}
            numbers += [number | row | {"side": side} for side, number in sides.items()]
        table = pivot(numbers, LABEL_HEADINGS | {"notes": "notes"}, ["metric", "side"], digits)
        tables.append(replace(table, title=name, records=[each.record(other) for each in compared]))
    return Section(title, tables=tables, notes=[SIGNIFICANT, *(f"[{number}] {why}" for why, number in notes.items())])


def against_paper(scores: Sequence[Score], asked: Sequence[str], digits: Digits) -> list[Section]:
    """Return a summary, and the paper's tables of the `asked` metrics, or of all, beside the run's numbers.

    The tables leave out pending results, which would bury the others after a run of a few of the paper's cells.
    """
    found, title = matches(scores), "Against the paper"
    wanted = [n for n in published_numbers() if n.key in found and (not asked or {"all", n.metric} & {*asked})]
    if not wanted:
        words = "Nothing to compare: this run has none of the paper's models on one of its datasets, with its settings."
        return [Section(title, [Point(words)], summary=True)]
    compared = {target: [_with_published(score, target) for score in found[target.key]] for target in wanted}
    parts: dict[str, list[Comparison]] = {}
    for target, candidates in compared.items():
        for each in (each for each in candidates if each.score.state != "pending"):
            name = f"Table {target.table}: {TITLES[target.table]} on {each.score.titles['dataset']}"
            parts.setdefault(name, []).append(each)

    def agreement(some: Sequence[Comparison]) -> str:
        gaps = [each.difference for each in some if each.difference]
        inside = sum(gap.low is not None and not gap.sign for gap in gaps)
        apart = digits.number(fmean(abs(gap.value) for gap in gaps))
        return f"{inside:,} of {len(gaps):,} within our 95% interval; {apart} points apart on average"

    done = [first for first, *_ in compared.values() if first.difference]
    lacking = f", and {len(wanted) - len(done):,} failed, pending or undefined" if len(done) < len(wanted) else ""
    points = [Point(f"{len(done):,} of the {len(published_numbers()):,} published figures compared{lacking}")]
    if accuracies := [each for each in done if each.score.task.predicts]:
        models = dict.fromkeys(each.score.titles["model"] for each in accuracies)
        lines = [f"{m}: {agreement([c for c in accuracies if c.score.titles['model'] == m])}" for m in models]
        points.append(Point(f"Accuracies: {agreement(accuracies)}", lines if len(lines) > 1 else []))
    warnings = dict.fromkeys(text for target in wanted for text in doubts(found[target.key][0], target))
    points += [Point(f"warning: {text}") for text in warnings]
    return [Section(title, points, summary=True), _side_by_side("Figure by figure", "paper", parts, digits)]


def _with_published(score: Score, target: PublishedNumber) -> Comparison:
    ours = score.estimate(target.metric)
    difference = ours and Estimate(*(end - target.value for end in ours if end is not None))
    published = {"value": target.value, "low": None, "high": None, "spread": None}
    other = number_of(score, target.metric) | published
    return Comparison(score, target.metric, other, difference, list(differences(score, target)))


def against_run(scores: Sequence[Score], other: Run, asked: Sequence[str], digits: Digits) -> list[Section]:
    """Return a summary and tables of the results that both runs have, on the splits and seeds that both have."""
    ours, parts = distinct(scores), dict[str, list[Comparison]]()
    matched = _counterparts(ours, distinct(scores_of(other)))
    for members in grouped(matched, PLACE).values():
        metrics = shown_metrics(members, asked)
        if compared := [each for score in members for each in _with_counterpart(score, matched[score], metrics)]:
            parts[place_name(members[0])] = compared
    everything = [each for compared in parts.values() for each in compared]
    shown, done = {each.score for each in everything}, {each.score for each in everything if each.difference}
    changed = {each.score for each in everything if each.difference and abs(each.difference.value) > 1e-9}
    counts = {
        "are unchanged": len(done - changed),
        "have changed": len(changed),
        "have no number in one of the runs": len(shown - done),
        "have no split or seed in common, and are left out": len(matched) - len(shown),
    }
    found = f"{len(matched):,} of this run's {counted(len(ours), 'result')} are also in {other.folder}"
    points = [Point(found, [f"{count:,} {words}" for words, count in counts.items() if count])]
    by_cause: dict[str, list[Comparison]] = {}
    for each in (each for each in everything if each.score in changed):
        by_cause.setdefault(" ".join(each.reasons) or "No recorded setting differs.", []).append(each)
    points += [Point(cause, list(_mean_changes(compared, digits))) for cause, compared in by_cause.items()]
    note = "A difference is this run minus the other. It has an interval only if the test images are the same."
    summary = Section(f"Against {other.record['name']}", points, notes=[note], summary=True)
    return [summary, _side_by_side("Result by result", "other", parts, digits)]


def _counterparts(ours: Sequence[Score], theirs: Sequence[Score]) -> dict[Score, Score]:
    """Map each of our scores to the other run's that has the same settings, or that alone differs only in numbers.

    If each run has just one model, the two may have different names.
    """
    is_lone = all(len(grouped(side, ["model"])) == 1 for side in (ours, theirs))
    names, matched = [*PLACE, "method", *CATEGORIES, *(() if is_lone else ["model"])], {}
    others = grouped(theirs, names)
    for key, members in grouped(ours, names).items():
        candidates = others.get(key, [])
        for score in members:
            is_alone = len(members) == len(candidates) == 1
            same = [other for other in candidates if is_alone or _settings(other) == _settings(score)]
            if same:
                matched[score] = same[0]
    return {score: matched[score] for score in ours if score in matched}


def _with_counterpart(score: Score, counterpart: Score, metrics: Sequence[str]) -> list[Comparison]:
    """Compare two runs' scores, each averaged over only those splits and seeds that both have."""
    ours, theirs = ({_seeds(part): part for part in each.parts} for each in (score, counterpart))
    reasons = []
    if score.repeats or counterpart.repeats:
        planned = [seeds for seeds in ours if seeds in theirs]
        shared = [seeds for seeds in planned if ours[seeds].values and theirs[seeds].values] or planned
        if not shared:
            return []
        score, counterpart = (mean_of([side[seeds] for seeds in shared]) for side in (ours, theirs))
        if len(shared) < max(len(ours), len(theirs)):
            reasons.append(f"Only the splits and seeds that both runs have are compared ({len(shared):,}).")
    here, there = _origin(score), _origin(counterpart)
    for name in (name for name in here | there if name in here.keys() & there.keys() or name.startswith(OPTION)):
        if here.get(name) != there.get(name):
            reasons.append(f"{name} is {written(here.get(name))} here, and {written(there.get(name))} there.")
    return [
        Comparison(score, metric, number_of(counterpart, metric), score.minus(counterpart, metric), reasons)
        for metric in metrics
    ]


def _seeds(part: Score) -> tuple[Any, ...]:
    """Return the seeds of a single score, including those that its dataset's or method's entry gives alone."""
    given = {axis: np.ravel(part.entry(kind).get("seed", [None])).tolist()[0] for axis, kind in _SEEDED.items()}
    return tuple(given.get(axis) if part[axis] is None else part[axis] for axis in REPEATS)


def _settings(score: Score) -> dict[str, Any]:
    """Return what was asked of a score: its axes, its method's options, its prompts and the values to tune over."""
    found = {OPTION + name: value for name, value in score.entry("method").get("options", {}).items()}
    found |= {axis: score[axis] for axis in settings_of([score]) if score[axis] is not None}
    found |= {name: {"tune": values} for name, values in score["tuned"].items() if not name.startswith(OPTION)}
    prompts = {f"The prompts' {name}": value for name, value in (score["prompts"] or {}).items()}
    return dict.fromkeys(TUNABLE) | found | prompts


def _origin(score: Score) -> dict[str, Any]:
    """Return all that a run has recorded of how a score came about."""
    record, found = score.run.record, _settings(score)
    entries = {kind: dict(score.entry(kind)) for kind in ("model", "dataset", "method")}
    entries["model"] |= {key: score.weights.get(key) for key in ("revision", "precision")}
    entries["dataset"] |= {"size": score.data["images"], "hash of test images": score.data["test_images"]}
    for kind, entry in entries.items():
        ignored = ["display_name", "seed", *(["options"] if kind == "method" else [])]
        found |= {f"The {kind}'s {key}": value for key, value in entry.items() if key not in ignored}
    plugins = (score["weighting"], entries["method"].get("plugin", score["method"]))
    found |= {f"The code of {name}": record["code"][name][:19] for name in plugins if name in record["code"]}
    return found | dict(zip(REPEATS, _seeds(score.parts[0]), strict=True)) | {"orch": record["versions"].get("orch")}


def _mean_changes(compared: Sequence[Comparison], digits: Digits) -> Iterator[str]:
    """Yield a line for each accuracy: how far the results have moved, and how many significantly."""
    for metric in dict.fromkeys(each.metric for each in compared if each.score.task.predicts):
        if gaps := [each.difference for each in compared if each.metric == metric and each.difference]:
            values = [gap.value for gap in gaps]
            mean, least, most = (digits.number(summary(values), signed=True) for summary in (fmean, min, max))
            extent = f" on average, from {least} to {most}" if len(gaps) > 1 else ""
            yield f"{metric}: {mean}{extent}; {tally(gaps, metric)}"


def against_mine(scores: Sequence[Score], mine: str, asked: Sequence[str], digits: Digits) -> Section:
    """Return a chosen method or model against each other one, on each dataset and over all of them.

    `mine` is `method=NAME` or `model=NAME`. No result is picked for being the best: each is set against those of the
    other side whose settings are the most alike.

    Raises:
        InputError: If the scores have no such method or model, or nothing to compare it with.
    """
    done = [score for score in distinct(scores) if score.headline]
    choices = dict.fromkeys(f"{key}={score[key]}" for key in ("method", "model") for score in done)
    if mine not in choices:
        raise InputError(f"--mine {mine}: no finished result has that. {suggest(mine, choices)}")
    key, _, name = mine.partition("=")
    parts = []
    for members in grouped(done, ("task", "world")).values():
        labels, rows = labels_of(members), dict[tuple[str, str], list[tuple[Score, Score]]]()
        for (dataset, _), theirs in grouped((s for s in members if s[key] != name), ("dataset", key)).items():
            for own, other in _most_alike([s for s in members if s.key(("dataset", key)) == (dataset, name)], theirs):
                label = labels[other]._replace(model_name="") if other["model"] == own["model"] else labels[other]
                rows.setdefault((str(labels[own]), str(label)), []).append((own, other))
        metrics = shown_metrics(members, asked or [members[0].headline])
        parts += [_mine_table(rows, metric, digits) for metric in metrics if rows]
    if not parts:
        raise InputError(f"--mine {mine}: there is no other {key} on the same dataset to compare it with.")
    note = "Each number is mine minus the other. A verdict is of a row's mean, and holds for its datasets alone."
    title = f"{next(score.titles[key] for score in done if score[key] == name)} against each other {key}"
    points, tables = zip(*parts, strict=True)
    return Section(title, points, tables, [note, intervals_note(done)], summary=True)


def _most_alike(ours: Sequence[Score], theirs: Sequence[Score]) -> list[tuple[Score, Score]]:
    """Pair each score of either side with those of the other side that differ from it in the fewest settings."""
    axes = ["model", "method", *settings_of([*ours, *theirs])]
    words = {score: [score.word(axis) for axis in axes] for score in (*ours, *theirs)}
    distances = {
        (mine, other): sum(bool(a and b) and a != b for a, b in zip(words[mine], words[other], strict=True))
        for mine, other in product(ours, theirs)
    }
    least: dict[Score, int] = {}
    for pair, distance in distances.items():
        least |= {score: min(distance, least.get(score, distance)) for score in pair}
    return [pair for pair, distance in distances.items() if distance in map(least.get, pair)]


def _mine_table(
    rows: Mapping[tuple[str, str], Sequence[tuple[Score, Score]]], metric: str, digits: Digits
) -> tuple[Point, Table]:
    """Return the count of the verdicts and their table, given the two scores of each row on each dataset."""
    numbers, means, records, gaps = [], [], [], []
    for (own_name, other_name), pairs in rows.items():
        compared = [Comparison(a, metric, number_of(b, metric), a.minus(b, metric)) for a, b in pairs]
        mean = compared[0]._replace(difference=_over_datasets(compared))
        row = {"mine": own_name, "against": other_name, "verdict": verdict(mean.difference, metric)}
        gaps.append(mean.difference)
        for each in compared:
            numbers.append(each.shown() | row | {"side": each.score.titles["dataset"]})
            records.append(each.record("other") | row | {"verdict": verdict(each.difference, metric)})
        if len(compared) > 1:
            means.append(mean.shown() | row | {"side": "mean of datasets"})
            unknown = dict.fromkeys(("dataset", "cell", "value", "low", "high", "spread", "other"))
            records.append(mean.record("other") | unknown | row)
    table = pivot([*numbers, *means], {axis: axis for axis in row}, ["side"], digits, empty="-")
    title = f"{metric}, {world_name(mean.score)}"
    return Point(f"{title}: {tally(gaps, metric)}"), replace(table, title=title, records=records)


def _over_datasets(compared: Sequence[Comparison]) -> Estimate | None:
    """Return the mean of the differences on several datasets, with the interval of that mean.

    Independent errors add in squares. If the datasets share test images, the errors are added in full, which is safe.
    """
    gaps = [each.difference for each in compared if each.difference]
    if len(gaps) < len(compared):
        return None
    value = fmean(gap.value for gap in gaps)
    margins = [(mean - low, high - mean) for mean, low, high in gaps if low is not None and high is not None]
    if len(margins) < len(gaps):
        return Estimate(value)
    images = [image for each in compared for image in each.score.images().get_column("image").unique()]
    power = 2 if len(set(images)) == len(images) else 1
    below, above = (np.linalg.norm(side, power).item() / len(gaps) for side in zip(*margins, strict=True))
    return Estimate(value, value - below, value + above)
