"""Small jobs for trials, which mark their steps with the SDK and need no framework."""

import asyncio
import sys
import textwrap
from pathlib import Path

from trimtab_cli.trial.plan import StoppingRule, TrialPlan, TrialResult
from trimtab_cli.trial.start import run_trial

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


def snapshot(*folders: Path) -> dict[Path, object]:
    return {
        path: (path.read_bytes() if path.is_file() else None, path.stat().st_mtime_ns)
        for folder in folders
        for path in folder.rglob("*")
    }
