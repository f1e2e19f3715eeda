"""The running runs as workloads, from their members' heartbeats."""

from collections import defaultdict
from datetime import datetime, timedelta

from trimtab_collector.jobs.heartbeat import STALE_AFTER, excused_until
from trimtab_collector.jobs.registry import Registry
from trimtab_collector.jobs.summary import MemberKind
from trimtab_collector.usage.workloads import Part, Throughput, Workload
from trimtab_protos.trimtab.collector.v1 import Capacity, GpuUse, Resources
from trimtab_runtime.store import Document


async def running_runs(registry: Registry, all_excused_until: datetime) -> list[Workload]:
    runs = await registry.catalog.running("job", "attempt", "started_at", "labels")
    parts = defaultdict(list)
    async for stored in registry.members.running():
        if stored.get("kind") != MemberKind.CONTROLLER:
            parts[stored["run_id"], stored["attempt"]].append(_part(stored, all_excused_until))
    return [
        Workload(
            run["job"],
            run["started_at"],
            parts[run["_id"], run["attempt"]],
            run_id=run["_id"],
            attempt=run["attempt"],
            labels=run.get("labels", ()),
        )
        for run in runs
    ]


def _part(stored: Document, all_excused_until: datetime) -> Part:
    site = stored.get("site") or {}
    is_in_a_job_pod = site.get("pod_uid") and site.get("node") and not stored["owner"]
    # A pod's heartbeat goes on while its kubelet does not answer.
    is_fresh = stored["seen_at"] - stored.get("sampled_at", stored["seen_at"]) < STALE_AFTER
    heard_until = max(excused_until(stored), all_excused_until)
    busy_at = stored.get("busy_at") or stored["joined_at"]
    return Part(
        container_id=site["pod_uid"] if is_in_a_job_pod else stored["_id"],
        node=site.get("node") or stored["host"],
        seen_at=None if stored.get("kind") else heard_until,
        # What a member last reported holds for as long as it was asked to pause.
        busy_at=heard_until if busy_at == stored["seen_at"] else busy_at,
        is_owner=stored["owner"],
        runtime_ids=site.get("container_runtime_ids", ()),
        capacity=Capacity(**site["capacity"]) if site.get("capacity") else None,
        requested=Resources(**stored["requested"] or {}),
        cpu_cores=stored.get("cpu_cores") if is_fresh else None,
        memory_bytes=stored.get("memory_bytes") if is_fresh else None,
        gpus=[GpuUse(*gpu) for gpu in stored.get("gpus", ())],
        rank=stored["rank"],
        throughput=throughput_of(stored, heard_until - stored["seen_at"]),
    )


def throughput_of(stored: Document, pause: timedelta = timedelta()) -> Throughput | None:
    if not (marks := stored.get("marks")):
        return None
    steps, seconds = marks[-1]
    steps_before, seconds_before = marks[0] if marks[0][1] < seconds else (0, 0.0)
    speed = (steps - steps_before) / (seconds - seconds_before) if seconds else 0.0
    return Throughput(steps, stored["step_seconds"], speed, stored["stepped_at"] + pause)
