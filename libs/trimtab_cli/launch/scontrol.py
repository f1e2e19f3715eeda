"""Asks Slurm's controller about the job that we are part of."""

import re
import subprocess
from collections.abc import Mapping

from trimtab_core import slurm

_PATIENCE_SECONDS = 4.0
_FIELD = re.compile(r"(?:^|\s)([A-Za-z]+)=(\S*)")


def show_job(environment: Mapping[str, str]) -> dict[str, str]:
    """The job's fields, with Unix times. Empty if `scontrol` is missing or does not answer."""
    return _show("job", slurm.job_id(environment), environment)


def show_step(environment: Mapping[str, str]) -> dict[str, str]:
    step = environment.get("SLURM_STEP_ID", "")
    name = f"{slurm.number(environment, 'JOB_ID')}.{step}" if step.isdecimal() else ""
    return _show("step", name, environment)


def _show(kind: str, name: str, environment: Mapping[str, str]) -> dict[str, str]:
    if not (name and slurm.is_on_a_node(environment)):
        return {}
    try:
        shown = subprocess.run(
            ["scontrol", "show", kind, name],
            env={**environment, "SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
            check=False,
        ).stdout.decode(errors="replace")
    except (OSError, subprocess.TimeoutExpired):
        return {}
    # A job's name and comment may hold anything, so the one is left out and the other comes last.
    return dict(reversed(_FIELD.findall(re.sub("JobName=.*", "", shown))))
