"""A task that takes steps until it is told otherwise. Its argument says how it takes SIGTERM."""

import os
import signal
import sys
import time
from pathlib import Path

import trimtab

how = sys.argv[1]


def say(text):
    os.write(1, f"{text}\n".encode())


signal.signal(signal.SIGUSR1, lambda *_: say("warned"))
if how == "saves":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
elif how == "ignores":
    signal.signal(signal.SIGTERM, lambda *_: say("ignored"))

with trimtab.init() as job:
    say("ready")
    number = 0
    while how != "ends" or number < 3:
        with job.step():
            time.sleep(0.05)
        number += 1
        if Path(f"fail-{os.environ['SLURM_JOB_ID']}-{os.environ['SLURM_PROCID']}").exists():
            raise ValueError("bad row")
