"""In a container, the cores and memory that a process may use are not the host's."""

from pathlib import Path

import psutil


def cores() -> int:
    """Count physical cores, within the process's affinity and its cgroup's quota."""
    from joblib import cpu_count

    return cpu_count(only_physical_cores=True)


def memory(root: Path = Path("/")) -> int:
    """Return the host's bytes of memory, or the lowest limit of the cgroups above this process."""
    limits, membership = [psutil.virtual_memory().total], root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # version 1, or 2
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            file = root / "sys/fs/cgroup" / controllers / folder / name
            if file.exists() and (limit := file.read_text().strip()).isdigit():
                limits.append(int(limit))
    return min(limits)
