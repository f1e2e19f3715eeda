"""Small jobs for trials, which mark their steps with the SDK and need no framework."""

import asyncio
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil

from tests.support.stack import has_ended
from tests.support.waiting import wait_for
from trimtab_cli.trial.plan import StoppingRule, TrialPlan, TrialResult
from trimtab_cli.trial.start import run_trial

SUPERVISOR = [sys.executable, "-m", "trimtab_cli.trial"]
LOOP = """
import time, trimtab
job = trimtab.init()
for step in range(10**6):
    with job.step(work=4):
        time.sleep(0.002)
"""


def script(*parts: str, name: str = "train.py") -> list[str]:
    Path(name).write_text("\n".join(map(textwrap.dedent, parts)))
    return [sys.executable, name]


def trial(
    command: list[str], steps: int = 8, guard_files: bool = True, **settings: str
) -> TrialResult:
    plan = TrialPlan(command, settings, StoppingRule(steps=steps), guard_files=guard_files)
    return asyncio.run(run_trial(plan))


def killed_halfway(command, victim, *flags, spawn=None) -> str:
    """Kills the "job" or the "supervisor" of a trial once the job prints `halfway PID`.

    Returns the output up to there, after every process of the trial has ended.
    """
    words, output = [*SUPERVISOR, "--steps=1000000", *flags, "--", *command], ""
    start = spawn or (lambda *words, **options: subprocess.Popen(words, text=True, **options))
    with start(*words, stdout=subprocess.PIPE) as supervisor:
        while not (line := supervisor.stdout.readline()).startswith("halfway"):
            assert line, output
            output += line
        tree = psutil.Process(supervisor.pid).children(recursive=True)
        os.kill(supervisor.pid if victim == "supervisor" else int(line.split()[1]), signal.SIGKILL)
        supervisor.communicate()
    wait_for(lambda: all(has_ended(each.pid) for each in tree))
    return output


def snapshot(*folders: Path) -> dict[Path, object]:
    return {
        path: (path.read_bytes() if path.is_file() else None, path.stat().st_mtime_ns)
        for folder in folders
        for path in folder.rglob("*")
    }
