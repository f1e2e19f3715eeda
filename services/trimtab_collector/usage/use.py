"""Adds up what runs and trials use, by job and by node. A GPU that is shared counts once."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple, TypeVar

from trimtab_collector.usage.workloads import Part, Throughput, Workload
from trimtab_protos.trimtab.collector import v1 as api

_Number = TypeVar("_Number", int, float)

# Several missed reports.
_SILENT_AFTER = timedelta(seconds=15)
# Steps have stopped when none has come for this many steps' time, and for `_SILENT_AFTER`.
_MISSED_STEPS = 3


class _Gpus(NamedTuple):
    held: float
    busy: float | None
    memory_bytes: int | None


class _Sharing:
    """Who has each GPU open."""

    def __init__(self, parts_by_workload: Iterable[Sequence[Part]]) -> None:
        self._holders: Counter[str] = Counter()
        self._busy: defaultdict[str, float] = defaultdict(float)
        for parts in parts_by_workload:
            gpus = [gpu for part in parts for gpu in part.gpus]
            self._holders.update({gpu.uuid for gpu in gpus})
            for gpu in gpus:
                self._busy[gpu.uuid] += gpu.busy or 0

    def of(self, parts: Sequence[Part]) -> _Gpus:
        """Sharers sample at different moments, so their parts of a GPU may add up to over 1."""
        gpus = [gpu for part in parts for gpu in part.gpus]
        return _Gpus(
            sum(1 / self._holders[uuid] for uuid in {gpu.uuid for gpu in gpus}),
            _total(g.busy / max(1.0, self._busy[g.uuid]) for g in gpus if g.busy is not None),
            _total(gpu.memory_bytes for gpu in gpus),
        )


def use_of(
    workloads: Sequence[Workload], nodes: Sequence[api.Node], now: datetime, idle_after: timedelta
) -> api.Use:
    heard = [[p for p in workload.parts if not _is_silent(p, now)] for workload in workloads]
    sharing = _Sharing(heard)
    by_name = {
        node.id: api.NodeUse(node.id, node.pools, node.capacity, api.Resources()) for node in nodes
    }
    jobs = []
    for workload, parts in zip(workloads, heard, strict=True):
        jobs.append(job := _job_use(workload, parts, sharing.of(parts), now))
        if (quiet := _quiet_for(parts, now)) >= idle_after and not job.silent:
            job.idle, job.idle_seconds = True, quiet.total_seconds()
        on_node: defaultdict[str, list[Part]] = defaultdict(list)
        for part in parts:
            on_node[part.node].append(part)
        on_node.pop("", None)
        for name, there in on_node.items():
            node = by_name.setdefault(name, api.NodeUse(name, requested=api.Resources()))
            _add_to_node(node, workload.name, there, sharing.of(there))
    for node in by_name.values():
        node.jobs = sorted(set(node.jobs))
    return api.Use(
        sorted(jobs, key=lambda job: (job.name, job.run_id)),
        [by_name[name] for name in sorted(by_name)],
    )


def _job_use(workload: Workload, parts: Sequence[Part], gpus: _Gpus, now: datetime) -> api.JobUse:
    owners = [part for part in parts if part.is_owner]
    rates = [part.throughput for part in parts if part.throughput]
    return api.JobUse(
        name=workload.name,
        run_id=workload.run_id,
        experiment=workload.experiment,
        started_at=workload.started_at,
        nodes=sorted({part.node for part in workload.parts} - {""}),
        requested=_requested(part.requested for part in workload.parts if part.is_owner),
        cpu_cores=_total(part.cpu_cores for part in owners),
        memory_bytes=_total(part.memory_bytes for part in owners),
        gpus=gpus.held,
        gpus_busy=gpus.busy,
        gpu_memory_bytes=gpus.memory_bytes,
        ranks=len({part.rank for part in workload.parts} - {None}),
        steps=max((part.throughput.steps for part in workload.parts if part.throughput), default=0),
        step_seconds=max((throughput.step_seconds for throughput in rates), default=None),
        steps_per_second=min((_speed(throughput, now) for throughput in rates), default=None),
        silent=len(parts) < len(workload.parts),
    )


def _add_to_node(node: api.NodeUse, name: str, parts: Sequence[Part], gpus: _Gpus) -> None:
    owners = [part for part in parts if part.is_owner]
    node.capacity = node.capacity or next((p.capacity for p in parts if p.capacity), None)
    node.requested = _requested([node.requested or api.Resources(), *(p.requested for p in owners)])
    node.cpu_cores += sum(part.cpu_cores or 0 for part in owners)
    node.memory_bytes += sum(part.memory_bytes or 0 for part in owners)
    node.gpus += gpus.held
    node.gpus_busy += gpus.busy or 0
    node.gpu_memory_bytes += gpus.memory_bytes or 0
    node.jobs.append(name)


def _quiet_for(parts: Sequence[Part], now: datetime) -> timedelta:
    """How long no part has been busy. Zero unless every owner is measured."""
    owners = [part for part in parts if part.is_owner]
    if not owners or any(owner.cpu_cores is None for owner in owners):
        return timedelta()
    # A pod knows only its CPU, so a process in it that knows its GPUs speaks for it.
    with_gpus = [part for part in parts if any(gpu.busy is not None for gpu in part.gpus)]
    spoken_for = {part.container_id for part in with_gpus if not part.is_owner}
    return now - max(p.busy_at for p in parts if not (p.is_owner and p.container_id in spoken_for))


def _is_silent(part: Part, now: datetime) -> bool:
    return part.seen_at is not None and now - part.seen_at > _SILENT_AFTER


def _speed(throughput: Throughput, now: datetime) -> float:
    waited = now - throughput.stepped_at
    missed = waited.total_seconds() * throughput.steps_per_second
    return 0.0 if waited > _SILENT_AFTER and missed > _MISSED_STEPS else throughput.steps_per_second


def _requested(requests: Iterable[api.Resources]) -> api.Resources:
    total = api.Resources()
    for request in requests:
        total.cpu_cores += request.cpu_cores
        total.memory_bytes += request.memory_bytes
        total.gpus += request.gpus
    return total


def _total(figures: Iterable[_Number | None]) -> _Number | None:
    known = [figure for figure in figures if figure is not None]
    return sum(known) if known else None
