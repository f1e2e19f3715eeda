"""torch.compile makes the same of a program whether or not it is watched."""

import json
import os
import subprocess
import sys
from pathlib import Path


def report(*flags):
    command = [sys.executable, Path(__file__).with_name("compiled.py"), *flags]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "trimtab" not in done.stderr
    return json.loads(done.stdout)


def test_results_graphs_breaks_frames_and_warnings_are_the_same():
    """Each is a new Python, since the compiler notes PyTorch's functions as it is imported."""
    assert report("--watched") == report()
