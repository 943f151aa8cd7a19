"""The dataset formats, by the names that a sweep file uses."""

from tasks.datasets.czsl import CzslSpec
from tasks.datasets.folders import FoldersSpec
from tasks.datasets.group_benchmarks import CelebaSpec, WaterbirdsSpec
from tasks.datasets.huggingface import HuggingFaceSpec
from tasks.datasets.shapes import ShapesSpec
from tasks.datasets.spec import DatasetSpec
from tasks.datasets.table import TableSpec

FORMATS: dict[str, type[DatasetSpec]] = {
    "table": TableSpec,
    "huggingface": HuggingFaceSpec,
    "folders": FoldersSpec,
    "czsl": CzslSpec,
    "waterbirds": WaterbirdsSpec,
    "celeba": CelebaSpec,
    "shapes": ShapesSpec,
}
