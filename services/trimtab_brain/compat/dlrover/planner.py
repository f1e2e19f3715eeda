"""Gathers what is known of a job, has the algorithms decide, and records the plan."""

import hashlib
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from trimtab_brain.compat.dlrover import teams
from trimtab_brain.compat.dlrover.decisions import requests, similarity, stages
from trimtab_brain.compat.dlrover.decisions.model import PS, Allotment, ExitReason, Job, Node
from trimtab_brain.compat.dlrover.decisions.options import Options
from trimtab_brain.compat.dlrover.decisions.record import NAME_SOURCES, Record
from trimtab_brain.compat.dlrover.decisions.reports import MAX_BYTES, MAX_CORES
from trimtab_brain.compat.dlrover.decisions.stages import Stage
from trimtab_brain.compat.dlrover.live_runs import live_run
from trimtab_brain.compat.dlrover.records import Records
from trimtab_brain.plans import Plans
from trimtab_core.rpc.link import Link
from trimtab_protos import brain
from trimtab_protos.native.dlrover import WorkflowFeature
from trimtab_protos.trimtab.brain import v1 as api
from trimtab_runtime.access import Identity

_MAX_LOOKBACK_HOURS = 100 * 365 * 24


class Planner:
    def __init__(
        self,
        records: Records,
        plans: Plans,
        collector: Link,
        caps: api.Caps,
        stranger: Callable[[], Identity],
    ) -> None:
        self._stranger = stranger
        self._records = records
        self._plans = plans
        self._collector = collector
        self._caps = caps

    async def plan(
        self, who: Identity, asked: str, subject: brain.OptimizeJobMeta, options: Options
    ) -> api.Plan | None:
        """None if nothing should change. `asked` is a stage, or empty for the one that fits."""
        state = subject.state or brain.JobState()
        record = await self._records.get(subject.uid) or teams.new_record(who, subject.uid)
        live = await live_run(self._collector, subject.uid, with_samples=not record.samples)
        record = record.seen_as(live.run)
        teams.require_own(who, record, "jobs.uid")
        stated = requests.stated_nodes(state, asked)
        job = record.as_job(live.samples or requests.stated_samples(state))
        job = replace(job, nodes=requests.merge_nodes(job.nodes, live.nodes, stated))
        stage = Stage(asked or (Stage.ANY_RUNNING if job.samples else Stage.CREATE))
        # In the stages in which the master reports an OOM, a repeat gets the first answer again.
        # In the others, a dead pod that is still listed must not keep the job from being tuned.
        answered = () if stage in (Stage.CREATE, Stage.PS_INITIAL) else record.oom_pods
        killed = [node for node in stated if node.oom and node.name not in answered]

        similar: list[Job] = []
        if any(node.role != PS for node in killed) if killed else stage is Stage.CREATE:
            similar = await self._similar(record, options)
        if killed:
            known = requests.with_requests(killed, job.nodes)
            decision = stages.recover(known, job, similar, options, record.planned_memory(PS))
        else:
            decision = stages.decide(stage, job, similar, options)
            decision.keep_worker_memory(record.stored.get("memory_after_oom", 0))
        if not decision.algorithms:
            return None
        decision.cap(self._caps.cpu_cores or MAX_CORES, self._caps.memory_bytes or MAX_BYTES)
        plan = await self._plans.issue(
            api.Plan(
                id=_oom_plan_id(record.id, killed) if killed else uuid.uuid4().hex,
                run_id=record.id,
                job=record.subject,
                stage=stage,
                issued_at=datetime.now(UTC),
                algorithms=decision.algorithms,
                groups=_allotments(decision.groups),
                pods=_allotments(decision.pods),
                reasons=decision.reasons,
                similar_run_ids=[other.id for other in similar],
            )
        )
        memory = {group.name: group.memory_bytes for group in plan.groups}
        if killed and plan.pods:
            memory[PS] = max(pod.memory_bytes for pod in plan.pods)
        await self._records.note_plan(record, memory, [node.name for node in killed])
        return plan

    async def _similar(self, record: Record, options: Options) -> list[Job]:
        """The jobs of the closest relation in which some job completed; else of the closest one."""
        lookback = timedelta(hours=min(options.lookback_hours, _MAX_LOOKBACK_HOURS))
        since = record.stored.get("created_at", datetime.now(UTC)) - lookback
        peers = teams.peers_of(record, self._stranger())

        async def related(sources: Sequence[str], keys: Sequence[str]) -> list[Record]:
            found = await self._records.related(sources, keys, since, peers) if keys else []
            return [other for other in found if other.id != record.id]

        step = _workflow_step(record)
        workflow = await related(["workflow"], list(filter(None, [record.kin.get("workflow")])))
        relations = [[other for other in workflow if _workflow_step(other) == step]]
        if not _any_completed(relations):
            relations += [await related(NAME_SOURCES, record.possible_names), workflow]
        if "model" in record.kin and not _any_completed(relations):
            near = await related(["model"], similarity.neighbouring_keys(record.shape))
            relations.append([other for other in near if _does_the_same_work(record, other)])
        chosen = max(relations, key=lambda found: (_any_completed([found]), bool(found)))
        return similarity.without_old_outliers([other.as_job() for other in chosen])


def _workflow_step(record: Record) -> str:
    return WorkflowFeature.FromString(record.stored.get("workflow_feature", b"")).node_id


def _does_the_same_work(first: Record, second: Record) -> bool:
    same_model = similarity.models_are_close(first.shape, second.shape)
    return same_model and similarity.datasets_agree(first.dataset, second.dataset)


def _any_completed(relations: Sequence[Sequence[Record]]) -> bool:
    return any(other.exit_reason == ExitReason.COMPLETED for found in relations for other in found)


def _oom_plan_id(run_id: str, killed: Sequence[Node]) -> str:
    """An id that is the same for a repeated report, so that one OOM raises memory once."""
    pods = sorted((node.name, node.memory) for node in killed)
    return hashlib.sha256(repr((run_id, pods)).encode()).hexdigest()[:32]


def _allotments(by_name: Mapping[str, Allotment]) -> list[api.Allotment]:
    return [
        api.Allotment(name, min(each.count, MAX_CORES), float(each.cpu), int(each.memory))
        for name, each in by_name.items()
    ]
