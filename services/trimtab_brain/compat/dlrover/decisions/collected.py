"""Turns the collector's members and batches into DLRover's nodes and samples."""

import bisect
import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from trimtab_brain.compat.dlrover.decisions import model
from trimtab_brain.compat.dlrover.decisions.model import ROLES, WORKER, Node, Sample
from trimtab_core.states import RunState
from trimtab_protos.native.collector import MemberBatch
from trimtab_protos.trimtab.collector.v1 import Member, Resources

# Members report on their own schedules, so one this far behind is taken to be still there.
_LATE_SECONDS = 10.0


class _Reading(NamedTuple):
    time: float
    cpu: float
    memory: float


def nodes_of(members: Sequence[Member], job: str) -> dict[str, Node]:
    """Nodes by member id. A pod is named by its host; other members are numbered within a role."""
    owners = [m for m in members if m.owner and (m.role or WORKER) in ROLES]
    nodes: dict[str, Node] = {}
    for role in ROLES:
        peers = [member for member in owners if (member.role or WORKER) == role]
        parsed = [model.parse_pod_name(member.host) for member in peers]
        are_pods = len({pod.id for pod in parsed if pod and pod.role == role}) == len(peers)
        for number, member in enumerate(peers):
            request = member.requested or Resources()
            nodes[member.id] = Node(
                name=member.host if are_pods else f"{job.partition('/')[2]}-{role}-{number}",
                role=role,
                cpu=request.cpu_cores,
                memory=request.memory_bytes,
                running=member.state == RunState.RUNNING,
                oom=member.state == RunState.OOM_KILLED,
            )
    return nodes


def samples_of(batches: Iterable[MemberBatch], nodes: Mapping[str, Node]) -> list[Sample]:
    """Line up the members' readings in at most 60 even intervals, of a second or more."""
    readings: dict[str, list[_Reading]] = {}
    step_ends: dict[str, list[tuple[float, int]]] = {}
    for each in batches:
        offset, used, steps = each.batch.clock_offset_ns, each.batch.samples, each.batch.steps
        if each.member_id in nodes and used.time_ns:
            times = ((time + offset) / 1e9 for time in used.time_ns)
            found = map(_Reading, times, used.cpu_cores, map(float, used.memory_bytes))
            readings.setdefault(each.member_id, []).extend(found)
        if steps.number:
            ends = zip(steps.start_ns, steps.duration_ns, steps.number, strict=False)
            step_ends.setdefault(each.member_id, []).extend(
                ((start + duration + offset) / 1e9, number) for start, duration, number in ends
            )
    if not readings:
        return []
    readings = {member: sorted(series) for member, series in readings.items()}
    step_ends = {member: sorted(series) for member, series in step_ends.items()}
    first = min(series[0].time for series in readings.values())
    last = max(series[-1].time for series in readings.values())
    count = min(model.KEPT_SAMPLES, round(last - first) + 1)
    width = max(1.0, (last - first) / count)
    samples = []
    for end in (last - width * before for before in reversed(range(count))):
        pods = []
        for member, series in readings.items():
            node = nodes[member]
            if node.id is not None and (inside := _between(series, end - width, end)):
                _, cpu, memory = zip(*inside, strict=True)
                pods.append((node.role, node.id, fmean(cpu), max(memory)))
        if pods:
            progress = [_progress(ends, end - width, end) for ends in step_ends.values()]
            speed = round(sum(speed for speed, _ in progress), 2)
            samples.append(Sample.of(pods, speed, sum(step for _, step in progress), int(end)))
    return samples


def _between(series: Sequence[_Reading], start: float, end: float) -> Sequence[_Reading]:
    """The readings of an interval; with none, the one just before it."""
    low, high = (bisect.bisect_right(series, (time, math.inf)) for time in (start, end))
    if low == high and low and start - series[low - 1].time < _LATE_SECONDS:
        low -= 1
    return series[low:high]


def _progress(ends: Sequence[tuple[float, int]], start: float, end: float) -> tuple[float, int]:
    """One rank's speed and step. DLRover counts every worker's batch, so ranks are summed."""
    low, high = (bisect.bisect_right(ends, (time, math.inf)) - 1 for time in (start, end))
    if high < 0:
        return 0.0, 0
    (since, _), (until, step) = ends[low := max(0, min(low, high - 1))], ends[high]
    is_stalled = end - until > max(_LATE_SECONDS, until - since)
    return (high - low) / (until - since) if until > since and not is_stalled else 0.0, step
