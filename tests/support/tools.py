"""Programs that `.ci/run` installs. Elsewhere, a test that needs a missing one is skipped."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from trimtab_cli.local import programs


def require_tool(tool):
    if found := shutil.which(tool):
        return found
    stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    return stop(f"{tool} is not installed: see .ci/run")


def is_nats_2_9(program):
    return " v2.9." in subprocess.check_output([program, "--version"], text=True)


def nats_for_clusters():
    """The usual nats-server if Trimtab accepts a cluster of it, and else the one of `.ci/run`."""
    if not is_nats_2_9(usual := programs.nats_server()):
        return usual
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return require_tool(str(cache / "trimtab/nats-server-2.10/usr/sbin/nats-server"))
