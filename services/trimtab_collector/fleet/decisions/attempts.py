"""What befell each attempt of a run: when it was slow or hung, and what its end threw away."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC
from typing import NamedTuple

from trimtab_collector.fleet.decisions.activity import Stored, host_of
from trimtab_collector.fleet.decisions.hours import Cause, Spell
from trimtab_core.states import NOT_SLOWDOWNS, CauseName, DiagnosisState, RunState, Trigger
from trimtab_protos.native import collector as native

# Whoever ends a job on purpose may well have what they came for, and a job whose token is
# refused runs on.
_HARMLESS = (CauseName.INTERRUPTED, CauseName.CANCELLED, CauseName.TOKEN_REFUSED)
_TERMINATED, _KILLED = 143, 137
_CLOCK_ERROR_SECONDS = 1.0
_A_HOSTS_DOING = (CauseName.CRASH, CauseName.HANG)
# The causes of a slowdown that a machine, its disks or its links can bring about.
_SLOW_HOST = frozenset(
    {"slow_rank", "host_contention", "communication", "data_loader", "checkpoint", "unexplained"}
)
# A hang is dated from the last step, unless the job has been doing something else since.
_LONGEST_UNNOTICED_HANG_SECONDS = 1800.0


class Ending(NamedTuple):
    """What ended an attempt that did not succeed."""

    cause: str
    summary: str = ""
    # Of the processes at fault. Empty if those are not known.
    hosts: Sequence[str] = ()
    exit_code: int | None = None

    @property
    def loses_work(self) -> bool:
        is_terminated = self.cause == CauseName.CRASH and self.exit_code == _TERMINATED
        return not is_terminated and self.cause not in _HARMLESS


class Outcome(NamedTuple):
    """An attempt, as evidence about its hosts."""

    start: float
    end: float
    hosts: Sequence[str]
    # "slow", "died", or empty if it was healthy.
    trouble: str = ""
    # Those of its hosts that the trouble is put down to. Empty means any of them.
    blamed: Sequence[str] = ()


@dataclass
class Attempt:
    number: int
    members: list[Stored]
    start: float
    end: float
    # When the next attempt began, or else the same as `end`.
    followed_at: float
    # Its stored diagnosis state, if it has one.
    case: Stored = field(default_factory=dict)
    ending: Ending | None = None
    # When its latest checkpoints were made. It is empty if that has expired or was never kept.
    saves: Sequence[float] = ()

    @property
    def hosts(self) -> list[str]:
        return sorted({host_of(each) for each in self.members if not _is_controller(each)})

    @property
    def has_ended_well(self) -> bool:
        states = {each["state"] for each in self.members if each["owner"]}
        return states == {RunState.SUCCEEDED} or RunState.SUSPENDED in states

    def replaced_pods(self) -> Iterator[Stored]:
        """The pods that failed, and whose place another then took."""
        pods = [each for each in self.members if each.get("kind") == "pod"]
        last_joined = {
            pod["role"]: pod["joined_at"] for pod in sorted(pods, key=lambda p: p["joined_at"])
        }
        for pod in pods:
            has_failed = pod["state"] not in (RunState.RUNNING, RunState.SUCCEEDED)
            if has_failed and pod["joined_at"] < pod["seen_at"] <= last_joined[pod["role"]]:
                yield pod

    def saved_at(self, before: float) -> float:
        """When the last checkpoint before that time was made, or 0."""
        times = self.saves or self._saves_by_their_step()
        return min(before, max((t for t in times if t <= before + _CLOCK_ERROR_SECONDS), default=0))

    def _saves_by_their_step(self) -> Iterator[float]:
        for save in self.case.get("checkpoints", {}).get("latest", ())[-1:]:
            for rank in self.members:
                if _steps(rank) and "stepped_at" in rank:
                    counters = rank["counters"]
                    # A save between two steps has the number of the one that follows.
                    since = max(0, counters["last_step"] - save["step"] + 1) / counters["steps"]
                    yield rank["stepped_at"].timestamp() - since * counters["stepping_seconds"]


def attempts_of(members: Sequence[Stored], started_at: float) -> list[Attempt]:
    """A launcher that outlives a restart belongs to the last attempt, though it was in them all."""
    by_number: defaultdict[int, list[Stored]] = defaultdict(list)
    for member in members:
        by_number[member["attempt"]].append(member)
    attempts: list[Attempt] = []
    for number, own in sorted(by_number.items()):
        if attempts:
            before = attempts[-1]
            joins = (each["joined_at"].timestamp() for each in own)
            later = min((time for time in joins if time >= before.end), default=before.end)
            # A launcher's own start comes a moment before it joins, and is no part of the loss.
            is_relaunched = any(each["owner"] for each in before.members)
            started_at = before.followed_at = before.end if is_relaunched else later
        end = max(each["seen_at"] for each in own).timestamp()
        attempts.append(Attempt(number, own, started_at, end, end))
    return attempts


def befell(attempt: Attempt, hang_after: float) -> tuple[dict[str, Spell], Outcome | None]:
    """The attempt's spells by their ids, and what it says of its hosts, if anything."""
    spells: dict[str, Spell] = {}
    trouble, named = "", list[str]()
    for diagnosis in _diagnoses(attempt.case):
        findings = [each for each in diagnosis.findings if each.cause not in NOT_SLOWDOWNS]
        if diagnosis.trigger == Trigger.HANG and diagnosis.findings:
            spells[diagnosis.id] = _hang(attempt, diagnosis, hang_after)
            trouble, named = "died", [*diagnosis.findings[0].hosts]
        elif findings:
            worst = max(findings, key=lambda each: each.slowdown)
            spells[diagnosis.id] = _slowdown(attempt, diagnosis, worst)
            if worst.cause in _SLOW_HOST and not trouble:
                trouble, named = "slow", [*worst.hosts]
        elif (diagnosis.trigger, diagnosis.state) == (Trigger.EARLIER_RUNS, DiagnosisState.CHANGED):
            # Slower than its earlier runs with nothing at fault in the job: so is a slow machine.
            trouble = trouble or "slow"
    if (ending := attempt.ending) and ending.loses_work:
        saved_at = attempt.saved_at(attempt.end)
        start = max(saved_at, attempt.start)
        words = _loss_in_words(ending, has_saved=bool(saved_at))
        spells[f"attempt {attempt.number}"] = Spell(
            Cause.FAILED, start, attempt.followed_at, 1.0, *words
        )
        if ending.cause in _A_HOSTS_DOING and trouble != "died":
            trouble, named = "died", [*ending.hosts]
    if ending and not trouble:
        return spells, None
    # A finding names a pod's host by the pod's name.
    blamed = {host_of(each) for each in attempt.members if each["host"] in named}
    if not trouble and (pods := [p for p in attempt.replaced_pods() if _has_crashed(p)]):
        trouble, blamed = "died", set(map(host_of, pods))
    return spells, Outcome(attempt.start, attempt.end, attempt.hosts, trouble, sorted(blamed))


def _diagnoses(case: Stored) -> Iterator[native.Diagnosis]:
    active = (each["diagnosis"] for each in case.get("inquiries", {}).values())
    return map(native.Diagnosis.FromString, (*case.get("past", ()), *active))


def _noticed_and_ended(attempt: Attempt, diagnosis: native.Diagnosis) -> tuple[float, float]:
    has_ended = diagnosis.HasField("ended_at")
    end = diagnosis.ended_at.ToDatetime(UTC).timestamp() if has_ended else attempt.end
    return diagnosis.noticed_at.ToDatetime(UTC).timestamp(), min(end, attempt.end)


def _stepping(attempt: Attempt) -> tuple[float, float] | None:
    """From the start of the attempt's first step to the report of its last."""
    spans = [
        (at.timestamp() - each["counters"]["stepping_seconds"], at.timestamp())
        for each in attempt.members
        if _steps(each) and (at := each.get("stepped_at"))
    ]
    return (min(start for start, _ in spans), max(end for _, end in spans)) if spans else None


def _hang(attempt: Attempt, diagnosis: native.Diagnosis, hang_after: float) -> Spell:
    noticed, end = _noticed_and_ended(attempt, diagnosis)
    start = noticed - hang_after
    if (stepping := _stepping(attempt)) and stepping[1] < noticed:
        start = max(stepping[1], noticed - _LONGEST_UNNOTICED_HANG_SECONDS)
    finding = diagnosis.findings[0]
    advice = f"{finding.advice} Under `trimtab run --on-hang kill`, a hang costs little."
    return Spell(Cause.HUNG, start, end, 1.0, finding.summary, advice.lstrip())


def _slowdown(attempt: Attempt, diagnosis: native.Diagnosis, finding: native.Finding) -> Spell:
    noticed, end = _noticed_and_ended(attempt, diagnosis)
    first, last = _stepping(attempt) or (attempt.start, attempt.end)
    start, end = first, min(end, last)
    if diagnosis.first_step and diagnosis.trigger != Trigger.OPENING:
        is_over = diagnosis.HasField("last_step")
        last_step = diagnosis.last_step if is_over else attempt.case["pace"]["last_step"]
        slow_for = (last_step - diagnosis.first_step) * diagnosis.step_seconds
        start = max(first, min(noticed, end - slow_for))
    share = 1 - 1 / max(1.0, finding.slowdown)
    return Spell(Cause.SLOW, start, end, share, finding.summary, finding.advice)


def _loss_in_words(ending: Ending, *, has_saved: bool) -> tuple[str, str]:
    lost = "the work since its last checkpoint" if has_saved else "all its work, with no checkpoint"
    summary = (
        f"It ended early ({ending.summary or ending.cause.replace('_', ' ')}), and lost {lost}."
    )
    save = "Save checkpoints more often" if has_saved else "Save checkpoints"
    if ending.cause in (CauseName.PREEMPTED, CauseName.TIMED_OUT):
        return summary, f"{save}, and on SIGTERM."
    return summary, f"Mend what ended it, which `trimtab diagnose` explains. {save}."


def _has_crashed(pod: Stored) -> bool:
    """An evicted or deleted pod ends by SIGTERM or SIGKILL, and so does one that is too large."""
    return pod.get("exit_code") not in (None, 0, _TERMINATED, _KILLED)


def _is_controller(member: Stored) -> bool:
    return member.get("kind") == "controller"


def _steps(member: Stored) -> int:
    return int((member.get("counters") or {}).get("steps", 0))
