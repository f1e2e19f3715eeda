"""Commands to map images to, and what they saw."""

import json
import shlex
import sys
from pathlib import Path
from typing import Any

_PROGRAMS = Path(__file__).with_name("programs")
SERVICE = shlex.join([sys.executable, str(_PROGRAMS / "service.py")])
CLIENT = shlex.join([sys.executable, str(_PROGRAMS / "client.py")])


def facts_of(client: Any, trial: Any) -> Any:
    """The environment, arguments and cores of a trial's "service" and "client"."""
    log = b"".join(client.trial_log(trial.name)).decode()
    line = next(line for line in log.splitlines() if " facts {" in line)
    return json.loads(line.partition(" facts ")[2])
