"""Tells whether a job was ended from outside, and why if it was Slurm that ended it.

Slurm's own message goes straight to the job's output file. Only a batch script can read it there,
so the tasks of `srun` ask the controller.
"""

import re
import signal
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trimtab_cli.launch import scontrol
from trimtab_cli.launch.command import SLURM_DAEMON, Request
from trimtab_core import slurm
from trimtab_core.states import CauseName
from trimtab_protos.trimtab.collector.v1 import Stop

# A job that goes on for this long after a signal has survived it.
_GRACE_NS = 600 * 10**9
# Slurm signals a job's processes one by one, so some may have died before we were told.
_SPREAD_NS = 5 * 10**8
_SLURM_NOTICE = re.compile(
    r"\*\*\* ((?:JOB|STEP) \S{1,40} ON \S{1,255} CANCELLED AT [^*\n]{1,120})\*"
)
# Slurm looks at time limits twice a minute, and `--signal` may come a minute early.
_NEAR_THE_LIMIT_SECONDS = 90
# A SIGTERM in the last half of the job's time, and this near its end, is that of `--signal`.
_LONGEST_WARNING_SECONDS = 900
# One answer serves the whole run, and a thousand questions at once would burden the controller.
_ASKING_TASKS = 16


class Reason(NamedTuple):
    # None if it is none of the three that a `Stop` can give, as when a node has failed.
    cause: CauseName | None
    notice: str
    # Whether Slurm is ending the job, and not only warning it.
    is_final: bool = True


def ask_slurm(requests: Sequence[Request], environment: Mapping[str, str]) -> Reason | None:
    """Why Slurm has sent SIGTERM, if it has, and if its controller says."""
    if not any(map(is_from_slurm, requests)):
        return None
    if slurm.number(environment, "PROCID") >= _ASKING_TASKS:
        return Reason(None, "", is_final=False)
    if not (job := scontrol.show_job(environment)):
        return None
    step = scontrol.show_step(environment) if job.get("JobState") == "RUNNING" else {}
    return reason_in(job, step, slurm.number(environment, "RESTART_COUNT"), time.time())


def is_from_slurm(request: Request) -> bool:
    return request.signal == signal.SIGTERM and request.sender.startswith(SLURM_DAEMON)


def reason_in(job: Mapping[str, str], step: Mapping[str, str], restarts: int, now: float) -> Reason:
    """From what `scontrol` shows. While we live, an ended job's state is just COMPLETING."""
    state, why, name = job.get("JobState"), job.get("Reason"), f"job {job.get('JobId')}"
    is_final, limit = state != "RUNNING", job.get("TimeLimit")
    if state == "TIMEOUT" or why == "TimeLimit":
        return Reason(CauseName.TIMED_OUT, f"{name} has reached its time limit of {limit}")
    if state == "NODE_FAIL" or why == "NodeDown":
        return Reason(None, f"a node of {name} has failed")
    if state == "PREEMPTED" or job.get("PreemptTime", "").isdecimal():
        return Reason(CauseName.PREEMPTED, f"{name} must make way for another", is_final)
    if _number(job, "Restarts") > restarts:
        return Reason(CauseName.PREEMPTED, f"{name} has been requeued")
    if is_final:
        return Reason(CauseName.CANCELLED, f"{name} has been cancelled")
    if now >= _number(step, "StartTime") + _seconds(step.get("TimeLimit", "")) - 1:
        notice = f"step {step['StepId']} has reached its time limit of {step['TimeLimit']}"
        return Reason(CauseName.TIMED_OUT, notice)
    start, end = _number(job, "StartTime"), _number(job, "EndTime")
    if end and end - now < min(_LONGEST_WARNING_SECONDS, (end - start) / 2):
        return Reason(CauseName.TIMED_OUT, f"{name} is near its time limit of {limit}", False)
    return Reason(CauseName.CANCELLED, f"this step of {name} was told to end", is_final=False)


def find_stop(
    requests: Sequence[Request],
    stream: str,
    environment: Mapping[str, str],
    now_ns: int,
    reason: Reason | None = None,
) -> Stop | None:
    """`stream` is the end of the command's error output, and `reason` that of `ask_slurm`."""
    is_final = reason is not None and reason.is_final
    recent = [each for each in requests if is_final or now_ns - each.time_ns < _GRACE_NS]
    # An `srun` within the command also cancels its step, with no reason, when a task has failed.
    notices = [each for each in _SLURM_NOTICE.findall(stream) if recent or "DUE TO" in each]
    if not recent and not notices:
        return None
    first = recent[0] if recent else Request(0, now_ns, "")
    if is_final:
        first = next(filter(is_from_slurm, reversed(recent)), first)
    stop = Stop(first.signal, first.time_ns - _SPREAD_NS * is_final, first.sender)
    stop.notice = first.reason
    if notices:
        reason = _reason_of(notices[-1].strip())
    elif reason is None and stop.signal == signal.SIGTERM and stop.sender != "timeout":
        reason = _likeliest_reason(environment)
    if reason is not None:
        stop.sender, stop.notice = "Slurm", reason.notice
        stop.preempted = reason.cause == CauseName.PREEMPTED
        stop.timed_out = reason.cause == CauseName.TIMED_OUT
        stop.cancelled = reason.cause == CauseName.CANCELLED
    return stop


def _reason_of(notice: str) -> Reason:
    if "PREEMPTION" in notice or "REQUEUE" in notice:
        return Reason(CauseName.PREEMPTED, notice)
    if "TIME LIMIT" in notice:
        return Reason(CauseName.TIMED_OUT, notice)
    is_plain = "DUE TO" not in notice or "DUE TO SIGNAL" in notice.upper()
    return Reason(CauseName.CANCELLED if is_plain else None, notice)


def _likeliest_reason(environment: Mapping[str, str]) -> Reason | None:
    """Of a SIGTERM that Slurm has not explained, as in a container without `scontrol`."""
    if "SLURM_JOB_ID" not in environment:
        return None
    end = slurm.number(environment, "JOB_END_TIME")
    is_due = end and time.time() > end - _NEAR_THE_LIMIT_SECONDS
    return Reason(CauseName.TIMED_OUT if is_due else CauseName.PREEMPTED, "")


def _number(fields: Mapping[str, str], name: str) -> int:
    return int(text) if (text := fields.get(name, "")).isdecimal() else 0


def _seconds(limit: str) -> float:
    """Of [DAYS-]HH:MM:SS. Anything else, such as UNLIMITED, is for ever."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", limit)):
        return float("inf")
    days, hours, minutes, seconds = (int(each or 0) for each in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
