"""Tells whether a job was ended from outside, and whether a scheduler preempted it."""

import re
import signal
import time
from collections.abc import Mapping, Sequence

from trimtab_cli.launch.command import Request
from trimtab_protos.trimtab.collector.v1 import Stop

# A job that goes on for this long after a signal has survived it.
_GRACE_NS = 600 * 10**9
_SLURM_NOTICE = re.compile(
    r"\*\*\* ((?:JOB|STEP) \S{1,40} ON \S{1,255} CANCELLED AT [^*\n]{1,120})\*"
)
# Slurm looks at time limits twice a minute, and `--signal` may come a minute early.
_NEAR_THE_LIMIT_SECONDS = 90


def find_stop(
    requests: Sequence[Request], stream: str, environment: Mapping[str, str], now_ns: int
) -> Stop | None:
    """`stream` is the end of the command's error output, where Slurm gives its reason."""
    recent = [each for each in requests if now_ns - each.time_ns < _GRACE_NS]
    # An `srun` within the command also cancels its step, with no reason, when a task has failed.
    notices = [each for each in _SLURM_NOTICE.findall(stream) if recent or "DUE TO" in each]
    if not recent and not notices:
        return None
    first = recent[0] if recent else Request(0, now_ns, "")
    stop = Stop(first.signal, first.time_ns, first.sender, notice=first.reason)
    is_slurms = "SLURM_JOB_ID" in environment and stop.signal == signal.SIGTERM
    end = environment.get("SLURM_JOB_END_TIME", "")
    if notices:
        stop.sender, stop.notice = "Slurm", notices[-1].strip()
        stop.preempted = "PREEMPTION" in stop.notice or "REQUEUE" in stop.notice
    elif is_slurms and end.isdecimal() and time.time() > int(end) - _NEAR_THE_LIMIT_SECONDS:
        stop.sender, stop.notice = "Slurm", "The job had reached its time limit"
    elif is_slurms and stop.sender != "timeout":
        stop.sender, stop.preempted = "Slurm", True
    return stop
