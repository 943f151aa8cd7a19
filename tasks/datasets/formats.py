"""The dataset formats, by the names that a sweep file uses."""

from tasks.datasets.base import DatasetSpec
from tasks.datasets.shapes import ShapesSpec
from tasks.datasets.table import TableSpec

FORMATS: dict[str, type[DatasetSpec]] = {
    "table": TableSpec,
    "shapes": ShapesSpec,
}
