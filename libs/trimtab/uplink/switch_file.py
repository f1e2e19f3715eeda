"""Reads the `profilingSwitch` file that MindCluster mounts into a job's pods."""

import os
from collections.abc import Mapping
from pathlib import Path

from trimtab_core.files import read_bytes
from trimtab_core.switches import SWITCHES, switch_values

_MOUNTED_FILE = "/user/cluster-info/datatrace-config/profilingSwitch"
_MAX_BYTES = 2**20


def switch_file(environment: Mapping[str, str], folder: Path) -> Path:
    return folder / (environment.get("TRIMTAB_SWITCH_FILE") or _MOUNTED_FILE)


def read_switches(file: Path) -> dict[str, bool] | None:
    """None if there is no file. A later MindCluster may write switches that we do not know."""
    if not os.path.exists(file):  # noqa: PTH110  Path.exists() raises in a closed folder.
        return None
    content = read_bytes(file, "profilingSwitch", _MAX_BYTES, "it must hold only the switches")
    return dict.fromkeys(SWITCHES, False) | switch_values(content, skip_unknown=True)
