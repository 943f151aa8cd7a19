"""Counting the CPU cores that a process may use."""

import os


def usable_cores() -> int:
    """Return the number of cores in this process's affinity, which `taskset`, Slurm and cpusets restrict."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
