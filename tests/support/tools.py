"""Programs that `.ci/run` installs. Elsewhere, a test that needs a missing one is skipped."""

import os
import shutil

import pytest


def require_tool(tool):
    if found := shutil.which(tool):
        return found
    stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    return stop(f"{tool} is not installed: see .ci/run")
