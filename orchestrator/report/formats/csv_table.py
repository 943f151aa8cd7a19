"""Renders the report's tables as one CSV table, with a row for each number."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from orchestrator.escaping import csv_text
from orchestrator.report.document import Digits, Document
from tasks.study.tasks import TASKS

_MEASURED = ("value", "low", "high", "spread", "paper", "other", "difference", "difference_low", "difference_high")


def records(document: Document, digits: Digits) -> str:
    """Return the numbers of all the document's tables as CSV text, rounded as `digits` says."""

    def rounded(record: Mapping[str, Any]) -> dict[str, Any]:
        measured = [name for name in _MEASURED if record.get(name) is not None]
        statistic = not TASKS[record["task"]].predicts
        return {**record, **{name: Decimal(digits.number(record[name], statistic=statistic)) for name in measured}}

    tables = [table for section in document.sections for table in section.tables]
    rows = [{"table": table.title} | rounded(record) for table in tables for record in table.records]
    return csv_text(list(rows[0] if rows else ["table"]), rows)
