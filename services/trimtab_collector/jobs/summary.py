"""What a run's members add up to: its outcome, its usage and its progress."""

from collections.abc import Sequence
from datetime import datetime
from enum import StrEnum
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from trimtab_core.states import RunState
from trimtab_protos.trimtab.collector.v1 import Member, Progress, Resources, RoleUsage

# As a shell reports SIGKILL.
_KILLED = 137
# When one member runs out of memory or vanishes, the others fail too; the run shows the cause.
_MOST_TELLING_FIRST = (
    *(RunState.OOM_KILLED, RunState.FAILED, RunState.LOST),
    *(RunState.SUSPENDED, RunState.SUCCEEDED),
)


class MemberKind(StrEnum):
    """What the collector finds in a cluster. A process that joins by itself has no kind."""

    POD = "pod"
    CONTROLLER = "controller"


class Outcome(NamedTuple):
    state: RunState
    exit_code: int | None = None


def outcome_of(members: Sequence[Member]) -> Outcome:
    """The owners decide. Ranks whose launcher never reached us decide in its place."""
    for member in members:
        if member.kind == MemberKind.CONTROLLER:
            return _outcome_in_cluster(member, [m for m in members if m.kind == MemberKind.POD])
    deciding = not_replaced([member for member in members if member.owner]) or members
    if any(member.state == RunState.RUNNING for member in deciding):
        return Outcome(RunState.RUNNING)
    if not deciding:
        return Outcome(RunState.LOST)
    telling = min(deciding, key=lambda member: _MOST_TELLING_FIRST.index(member.state))
    return Outcome(RunState(telling.state), telling.exit_code)


def usage_of(members: Sequence[Member]) -> list[RoleUsage]:
    roles: dict[str, list[Member]] = {}
    for member in members:
        if member.owner and member.usage is not None:
            roles.setdefault(member.role, []).append(member)
    return [_role_usage(role, roles[role], members) for role in sorted(roles)]


def progress_of(members: Sequence[Member]) -> Progress:
    counters = [member.counters for member in members if member.counters is not None]
    speeds = [each.steps / each.stepping_seconds for each in counters if each.stepping_seconds > 0]
    later = [each.later_steps_seconds / (each.steps - 1) for each in counters if each.steps > 1]
    return Progress(
        ranks=len({member.rank for member in members if member.rank is not None}),
        steps=max((each.steps for each in counters), default=0),
        steps_per_second=min(speeds, default=0.0),
        spans=sum(each.spans for each in counters),
        dropped=sum(each.dropped for each in counters),
        step_seconds=max(later, default=0.0),
    )


def _outcome_in_cluster(controller: Member, pods: Sequence[Member]) -> Outcome:
    """A pod may fail and be replaced, so only the controller knows. The pods tell why it failed."""
    if controller.state != RunState.FAILED:
        exit_code = 0 if controller.state == RunState.SUCCEEDED else None
        return Outcome(RunState(controller.state), exit_code)
    if any(pod.oom_killed for pod in pods):
        return Outcome(RunState.OOM_KILLED, _KILLED)
    return Outcome(RunState.FAILED, max((pod.exit_code or 0 for pod in pods), default=0) or None)


def _most_at_once(pods: Sequence[Member]) -> int:
    """A pod that took another's place is not one more worker."""
    starts = [(pod.joined_at, 1) for pod in pods if pod.joined_at]
    ends = [(pod.seen_at, -1) for pod in pods if pod.seen_at and pod.state != RunState.RUNNING]
    return max(1, *accumulate((change for _, change in sorted([*starts, *ends])), initial=0))


def not_replaced(owners: Sequence[Member]) -> list[Member]:
    """Leaves out a lost owner whose place another took before the loss was noticed."""
    place_of = attrgetter("role", "rank", "host")
    last_joined: dict[object, datetime] = {}
    for owner in owners:
        if at := owner.joined_at:
            last_joined[place_of(owner)] = max(at, last_joined.get(place_of(owner), at))

    def was_replaced(owner: Member) -> bool:
        joined, seen = last_joined.get(place_of(owner)), owner.seen_at
        return owner.state == RunState.LOST and bool(joined and seen and joined > seen)

    return [owner for owner in owners if not was_replaced(owner)]


def _role_usage(role: str, members: Sequence[Member], everyone: Sequence[Member]) -> RoleUsage:
    # The kubelet knows nothing of GPUs or leaks, but a process in a pod does.
    in_role = [each.usage for each in everyone if each.usage is not None and each.role == role]
    usages = [member.usage for member in members if member.usage is not None]
    requests = [member.requested or Resources() for member in members]
    has_pods = any(member.kind == MemberKind.POD for member in members)
    return RoleUsage(
        role=role,
        count=_most_at_once(members) if has_pods else len(members),
        requested=Resources(
            cpu_cores=max(request.cpu_cores for request in requests),
            memory_bytes=max(request.memory_bytes for request in requests),
            gpus=max(request.gpus for request in requests),
        ),
        seconds=max(usage.seconds for usage in usages),
        cpu_mean_cores=max(u.cpu_seconds / u.seconds if u.seconds else 0.0 for u in usages),
        cpu_p95_cores=max(usage.cpu_p95_cores for usage in usages),
        cpu_peak_cores=max(usage.cpu_peak_cores for usage in usages),
        memory_peak_bytes=max(usage.memory_peak_bytes for usage in usages),
        gpu_memory_peak_bytes=max(usage.gpu_memory_peak_bytes for usage in in_role),
        memory_leak_bytes_per_hour=max(usage.memory_leak_bytes_per_hour for usage in in_role),
        gpu_memory_leak_bytes_per_hour=max(u.gpu_memory_leak_bytes_per_hour for u in in_role),
        oom_killed=any(m.state == RunState.OOM_KILLED or m.oom_killed for m in members),
    )
