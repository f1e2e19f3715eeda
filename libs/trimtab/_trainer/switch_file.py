"""Reads the `profilingSwitch` file that MindCluster mounts into a job's pods."""

import json
import os
from pathlib import Path

from trimtab._shared.switches import SWITCHES, is_on

_MOUNTED_FILE = "/user/cluster-info/datatrace-config/profilingSwitch"
_MAX_BYTES = 2**20


def switch_file() -> Path:
    return Path(os.environ.get("TRIMTAB_SWITCH_FILE") or _MOUNTED_FILE).absolute()


def read_switches(file: Path) -> dict[str, bool] | None:
    """None if the file is missing or bad, as it may be for a moment while it is rewritten."""
    try:
        with file.open("rb") as opened:
            values = json.loads(opened.read(_MAX_BYTES + 1)[:_MAX_BYTES])
        return {name: is_on(values.get(name, ""), name) for name in SWITCHES}
    except (OSError, ValueError, AttributeError, RecursionError):
        return None
