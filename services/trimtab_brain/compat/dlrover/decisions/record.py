"""Reads one run's stored record: DLRover's reports, and what the collector said of it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from statistics import fmean, median
from typing import Any

from trimtab_brain.advice.history import Observation, RoleUse, load_observation, observe
from trimtab_brain.advice.names import recurring_name
from trimtab_brain.advice.sizing import quantile
from trimtab_brain.compat.dlrover.decisions import model
from trimtab_brain.compat.dlrover.decisions.model import PS, WORKER, ExitReason, Peaks, Sample
from trimtab_brain.compat.dlrover.decisions.reports import MAX_BYTES, MAX_CORES
from trimtab_brain.compat.dlrover.decisions.similarity import Dataset, ModelShape
from trimtab_core.names import DEFAULT_NAMESPACE
from trimtab_core.states import RunState
from trimtab_protos.native.dlrover import JobMeta, ModelFeature
from trimtab_protos.trimtab.collector.v1 import Run

# Where a job's name can come from, the most reliable first.
NAME_SOURCES = ("collector", "workflow_name", "meta", "pods")
_OOM_EXITS: Mapping[str, str] = {
    ExitReason.WORKER_OOM: WORKER,
    ExitReason.PS_OOM: PS,
    ExitReason.EVALUATOR_OOM: "evaluator",
}
_MAX_GROUP = 10_000


class Record:
    def __init__(self, stored: Mapping[str, Any]) -> None:
        self.stored = stored
        self.id: str = stored["_id"]
        self.kin: Mapping[str, str] = stored.get("kin", {})
        self.oom_pods: frozenset[str] = frozenset(stored.get("oom_pods", ()))

    @property
    def name(self) -> str:
        """The recurring job that this is a run of. Empty while nothing reliable says."""
        names = (self.kin[source] for source in NAME_SOURCES if source in self.kin)
        return self.stored.get("job") or next(names, "")

    @property
    def subject(self) -> str:
        namespace = self.stored.get("namespace", DEFAULT_NAMESPACE)
        return self.name or f"{namespace}/{self.id.replace('/', '_')}"

    @property
    def possible_names(self) -> list[str]:
        """Names to seek similar jobs under. A doubtful JobMeta's serves if there is no other."""
        meta = JobMeta.FromString(self.stored.get("meta", b""))
        names = {self.kin[source] for source in NAME_SOURCES if source in self.kin}
        return sorted(names or {recurring_name(meta.namespace, meta.name)} - {""})

    @property
    def model_feature(self) -> ModelFeature:
        return ModelFeature.FromString(self.stored.get("model_feature", b""))

    @property
    def shape(self) -> ModelShape:
        return ModelShape.of(self.model_feature)

    @property
    def dataset(self) -> Dataset:
        feature = self.stored.get("training_set_feature", {})
        return Dataset(feature.get("dataset_name", ""), feature.get("dataset_size", 0))

    @property
    def exit_reason(self) -> str:
        if "job_exit_reason" in self.stored or not self.collected:
            return str(self.stored.get("job_exit_reason", ""))
        if killed := [use.role for use in self.collected.roles if use.oom_killed]:
            return ExitReason.PS_OOM if PS in killed else ExitReason.WORKER_OOM
        if self.collected.state == RunState.SUCCEEDED:
            return ExitReason.COMPLETED
        return "" if self.collected.state == RunState.RUNNING else ExitReason.UNKNOWN_ERROR

    @cached_property
    def samples(self) -> list[Sample]:
        return [Sample.unpack(packed) for packed in self.stored.get("samples", ())]

    @cached_property
    def collected(self) -> Observation | None:
        stored = self.stored.get("collected")
        return load_observation(stored) if stored else None

    @cached_property
    def requests(self) -> dict[str, model.Allotment]:
        """Each role's request, from the `resource` report, which may hold any text at all."""
        try:
            groups = json.loads(self.stored.get("resource", ""))["node_group_resources"]
            return {role: _request(groups[role]) for role in model.ROLES if role in groups}
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            return {}

    def seen_as(self, run: Run | None) -> "Record":
        """The record as it will be once the collector's events about `run` have arrived."""
        if run is None:
            return self
        fields = collected_fields(run)
        kin = {**self.kin, "collector": fields.pop("kin.collector")}
        return Record({**self.stored, **fields, "kin": kin})

    def planned_memory(self, role: str) -> float:
        return float(self.stored.get("planned_memory", {}).get(role, 0))

    def peaks(self) -> dict[str, Peaks]:
        return {role: Peaks(**peaks) for role, peaks in self.stored.get("peaks", {}).items()}

    def as_job(self, collected_samples: Sequence[Sample] = ()) -> model.Job:
        """The algorithms' input: from reports, else the collector's samples, else its summary."""
        samples, earlier = self.samples, {}
        if self.stored.get("sample_count", 0) > len(samples):
            earlier = self.peaks()
        elif not samples and self.collected:
            uses = {use.role or WORKER: use for use in self.collected.roles}
            earlier = {
                role: Peaks(use.cpu_p95_cores, use.memory_peak_bytes) for role, use in uses.items()
            }
            samples = [_summary(uses)]
        samples = self.samples or list(collected_samples) or samples
        hyper = self.stored.get("training_hyper_params", {})
        recv_ops = max(0, self.model_feature.recv_op_count)
        return model.Job(
            id=self.id,
            samples=samples,
            earlier_peaks=earlier,
            nodes=self._nodes(samples),
            exit_reason=self.exit_reason,
            batch_size=hyper.get("batch_size", 0),
            epoch=hyper.get("epoch", 0),
            max_steps=hyper.get("max_steps", 0),
            dataset_size=self.dataset.size,
            recv_op_count=recv_ops if "model_feature" in self.stored else None,
            last_planned_worker_memory=self.planned_memory(WORKER),
        )

    def as_observation(self) -> Observation | None:
        """The run as Trimtab's own advice sees it, if it has ended unseen by the collector."""
        if self.collected or not (self.name and self.stored.get("peaks") and self.exit_reason):
            return None
        ended, last = self.stored["ended_at"].timestamp(), self.samples[-1]
        seconds = last.time_stamp - self.stored.get("first_time_stamp", last.time_stamp)
        if not 0 < seconds < ended:
            seconds = max(0, ended - self.stored["created_at"].timestamp())
        state = RunState.SUCCEEDED if self.exit_reason == ExitReason.COMPLETED else RunState.FAILED
        workers = max(sample.workers for sample in self.samples)
        return Observation(
            run_id=self.id,
            attempt=1,
            revision=self.stored["reports"],
            job_uid="",
            state=RunState.OOM_KILLED if self.exit_reason in _OOM_EXITS else state,
            started=ended - seconds,
            roles=tuple(self._use(role, peaks, seconds) for role, peaks in self.peaks().items()),
            workers=workers,
            steps_per_second=median(s.speed for s in self.samples if s.workers == workers),
            global_steps=True,
        )

    def _use(self, role: str, peaks: Peaks, seconds: float) -> RoleUse:
        series = list(map(sorted, model.cpu_by_pod(self.samples, role).values())) or [[peaks.cpu]]
        request = self.requests.get(role, model.Allotment())
        killed = {parsed.role for name in self.oom_pods if (parsed := model.parse_pod_name(name))}
        return RoleUse(
            role=role,
            count=max(1, *(len(sample.cpu_of(role)) for sample in self.samples)),
            seconds=seconds,
            memory_peak_bytes=int(peaks.memory),
            cpu_mean_cores=max(map(fmean, series)),
            cpu_p95_cores=max(quantile(cores, 0.95) for cores in series),
            requested_memory_bytes=int(request.memory),
            requested_cpu_cores=request.cpu,
            # A pod that was killed and then ran on with more has shown its need in the peak.
            oom_killed=_OOM_EXITS.get(self.exit_reason) == role
            or (role in killed and peaks.memory <= request.memory),
        )

    def _nodes(self, samples: Sequence[Sample]) -> list[model.Node]:
        prefix = self.stored.get("ps_prefix") or self.subject.partition("/")[2]
        killed = {parsed[1:] for name in self.oom_pods if (parsed := model.parse_pod_name(name))}
        nodes = []
        for role in (WORKER, PS):
            request = self.requests.get(role, model.Allotment())
            sampled = {pod for sample in samples for pod in sample.memory_of(role)}
            for pod in sorted(sampled or range(request.count)):
                nodes.append(
                    model.Node(
                        name=f"{prefix}-{role}-{pod}",
                        role=role,
                        cpu=request.cpu,
                        memory=request.memory,
                        running=not sampled or pod in samples[-1].memory_of(role),
                        oom=(role, pod) in killed,
                    )
                )
        return nodes


def collected_fields(run: Run) -> dict[str, Any]:
    """What a record keeps of the collector's description of a run, by path in the record."""
    seen = observe(run)
    return {
        "job": run.job,
        "job_uid": run.job_uid,
        "kin.collector": recurring_name(*run.job.split("/")),
        "collected": asdict(seen) if seen else None,
        "collected_revision": run.revision,
    }


def _request(group: Any) -> model.Allotment:
    resource = group.get("node_resource") or {}
    cpu, memory = float(resource.get("cpu") or 0), float(resource.get("memory") or 0) * 2**20
    return model.Allotment(
        count=min(int(group.get("count") or 0), _MAX_GROUP),
        cpu=cpu if 0.001 <= cpu < MAX_CORES else 0,
        memory=memory if 1 <= memory < MAX_BYTES else 0,
    )


def _summary(uses: Mapping[str, RoleUse]) -> Sample:
    """One sample that stands for a whole run, with each pod like the busiest of its role."""
    pods = {role: range(min(use.count, _MAX_GROUP)) for role, use in uses.items()}
    return Sample(
        cpu={role: dict.fromkeys(pods[role], use.cpu_mean_cores) for role, use in uses.items()},
        memory={
            role: dict.fromkeys(pods[role], float(use.memory_peak_bytes))
            for role, use in uses.items()
        },
    )
