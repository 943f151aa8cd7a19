"""Grouping the cells of one subject that have the same points, so that a worker computes those points only once."""

from collections.abc import Hashable, Sequence

from orchestrator.planning.plan import WorkUnit
from tasks.study.settings import is_zero_shot

_LARGEST_GROUP = 8  # the points are then a small part of the group's work
_GROUPS_PER_CORE = 2  # with fewer, some cores would be idle while the last groups run


def groups_sharing_points(units: Sequence[WorkUnit], *, cells_per_core: int) -> list[list[WorkUnit]]:
    """Return the work units in groups, with the zero-shot and the whitened ones first, as they take longest.

    `cells_per_core` is how many cells of the whole sweep are waiting for each core. If that is small, every work unit
    is a group of its own, because running them side by side is quicker than sharing.
    """
    size = min(max(cells_per_core // _GROUPS_PER_CORE, 1), _LARGEST_GROUP)
    alike: dict[Hashable, list[WorkUnit]] = {}
    for unit in sorted(
        units, key=lambda u: not is_zero_shot(u.cell.settings) and u.cell.settings["whitening"] == "none"
    ):
        settings = unit.cell.settings
        alike.setdefault(unit if is_zero_shot(settings) else settings.of_points(), []).append(unit)
    return [members[start : start + size] for members in alike.values() for start in range(0, len(members), size)]
