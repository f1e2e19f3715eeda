"""Works out where this process runs: on what machine, and in which container and pod."""

import os
import re
from pathlib import Path

from trimtab_core.identity import is_under_launcher
from trimtab_protos.trimtab.collector.v1 import Capacity, Site

_IN_CGROUP = re.compile(r"[/-]([0-9a-f]{64})(?:\.scope)?$", re.MULTILINE)
# With a cgroup namespace of its own, a container shows only in the files that it was given.
_IN_MOUNTS = re.compile(r"/containers/([0-9a-f]{64})/hostname /etc/hostname ")
_POD_IN_MOUNTS = re.compile(r"/([0-9a-f-]{36})/etc-hosts /etc/hosts ")


def find_site() -> Site:
    capacity = Capacity(
        cpu_cores=os.cpu_count() or 0,
        memory_bytes=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        gpus=len(list(Path("/dev").glob("nvidia[0-9]*"))),
    )
    site = site_from(capacity, _read("cgroup"), _read("mountinfo"))
    site.under_launcher = is_under_launcher(os.environ)
    return site


def site_from(capacity: Capacity, cgroups: str, mounts: str) -> Site:
    container = _IN_CGROUP.search(cgroups) or _IN_MOUNTS.search(mounts)
    pod = _POD_IN_MOUNTS.search(mounts)
    return Site(capacity, [container[1]] if container else [], pod[1] if pod else "")


def _read(name: str) -> str:
    try:
        return Path("/proc/self", name).read_text(errors="replace")
    except OSError:
        return ""
