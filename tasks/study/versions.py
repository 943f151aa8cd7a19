"""The versions of the formulas. They are part of the cache's keys, so that a changed formula is computed anew."""

from tasks.study.axes import AXES
from tasks.study.axis import Values
from tasks.study.settings import Evaluation

# Raise this only for a change to what all results share, such as a geometry. Methods, metrics and axes have versions of
# their own, in their tables.
SHARED_FORMULA_VERSION = 1
# Raise this with any change that alters an embedding.
EMBEDDING_VERSION = 1
# Raise this with a change that alters only the embeddings of `decoder: uint8`.
UINT8_VERSION = 2


def changed_formulas(cell: Values, evaluation: Evaluation) -> list[str]:
    """Name each formula behind one result that is past its first version, with that version."""
    versions = {f"axis {name}": axis.version for name, axis in AXES.items() if axis.is_used(cell.get(name))}
    versions[f"method {evaluation.method}"] = evaluation.method_entry.version
    versions |= {f"metric {name}": version for name, version in evaluation.task_entry.metric_versions.items()}
    return sorted(f"{name}, version {version}" for name, version in versions.items() if version > 1)
