"""Finds the files of this process's memory cgroup, of version 1 or 2."""

import os
from pathlib import Path

from trimtab_core import proc

_CGROUPS = Path("/sys/fs/cgroup")


def cgroup_files(v1_name: str, v2_name: str) -> list[Path]:
    """A file of our memory cgroup and of each of its ancestors, innermost first."""
    for line in os.fsdecode(proc.read("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if "memory" in controllers.split(","):
            root, name = _CGROUPS / "memory", v1_name
        elif not controllers:
            root, name = _CGROUPS, v2_name
        else:
            continue
        # A container may see its own cgroup at the root, whatever the path says.
        own = Path(path.lstrip("/"))
        files = [root / folder / name for folder in (own, *own.parents)]
        if found := [file for file in files if os.access(file, os.R_OK)]:
            return found
    return []
