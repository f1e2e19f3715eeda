"""Callers of brain-service and the collector, for the tests and the benchmark."""

import asyncio
import json
import uuid
from contextlib import ExitStack

import grpc
import nats

from trimtab_protos import brain
from trimtab_protos.trimtab.collector import v1 as collector

MIB = 2**20
GIB = 2**30
CREATE = "job_stage_create"

_TYPE_OF = {
    "training_hyper_params": 0,
    "workflow_feature": 1,
    "training_set_feature": 2,
    "model_feature": 3,
    "runtime_info": 4,
    "job_exit_reason": 5,
    "extra_info": 6,
    "type": 7,
    "resource": 8,
    "customized_data": 9,
    "job_optimization": 10,
}


def unique():
    return f"u{uuid.uuid4().hex[:12]}"


class Wire(ExitStack):
    """grpcio, as DLRover uses it. `brain_address` is that of a replica to call instead."""

    def __init__(self, stack, brain_address=None):
        super().__init__()
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 200)]
        self._brain, self._collector = (
            self.enter_context(grpc.insecure_channel(address, options))
            for address in (
                brain_address or stack.address("brain-service"),
                stack.address("metrics-collector"),
            )
        )
        self._token = [("authorization", f"Bearer {stack.token('trainer')}")]

    def call(self, route, message, token=None):
        metadata = [("authorization", f"Bearer {token}")] if token else []
        call = self._brain.unary_unary(route)
        return call(bytes(message), metadata=metadata, timeout=60, wait_for_ready=True)

    def optimize(self, stage, *jobs, config=None, **fields):
        config = brain.OptimizeConfig(customized_config=config or {}, **fields)
        request = brain.OptimizeRequest(stage, config, list(jobs))
        return brain.OptimizeResponse.parse(self.call("/brain.Brain/optimize", request))

    def job(self, name="", *, run_id=None, **meta):
        """A DLRover job. With a name, its JobMeta is complete."""
        if name:
            namespace, _, name = name.partition("/")
            meta = {"name": name, "namespace": namespace, "user": "ada", **meta}
        return DlroverJob(self, brain.JobMeta(uuid=run_id or unique(), **meta))

    def tell_collector(self, method, message):
        route = f"/trimtab.collector.v1.Reports/{method}"
        call = self._collector.unary_unary(route)
        call(bytes(message), metadata=self._token, timeout=60, wait_for_ready=True)

    def join(self, job, run_id, *, role="", host="node", cpu=0, memory=0):
        """Start a launcher, and return its id."""
        request = collector.Resources(cpu, memory)
        member = collector.Member(unique(), owner=True, role=role, host=host, requested=request)
        self.tell_collector("Join", collector.JoinRequest(job, run_id, member))
        return member.id

    def use(self, member, peak, *, cores=1.0, seconds=0.001, gpu=0, batch=None):
        usage = collector.Usage(seconds, cores * seconds, cores, cores, peak, gpu)
        self.tell_collector("Report", collector.ReportRequest(member, 1, batch, usage))

    def leave(self, member, exit_code=0, oom=False):
        self.tell_collector("Leave", collector.LeaveRequest(member, exit_code, oom))

    def run(self, job, peak, *, cpu=0, memory=0, exit_code=0, oom=False, **usage):
        """A whole run of one launcher. Returns its id."""
        member = self.join(job, run_id := unique(), cpu=cpu, memory=memory)
        self.use(member, peak, **usage)
        self.leave(member, exit_code or 137 * oom, oom)
        return run_id


class DlroverJob:
    def __init__(self, wire, meta):
        self.wire, self.meta, self.id = wire, meta, meta.uuid
        self.prefix = meta.name if meta.user else "job"

    def report(self, **fields):
        kind = next((name for name in fields if name in _TYPE_OF), "type")
        fields = {"data_store": "base_datastore", "metrics_type": _TYPE_OF[kind], **fields}
        self.wire.call(
            "/brain.Brain/persist_metrics", brain.JobMetrics(job_meta=self.meta, **fields)
        )
        return self

    def sample(self, *, times=1, speed=10.0, step=0, time=0, **roles):
        """Each role is a list of (cores, bytes)."""
        pods = [
            brain.PodMeta(f"{self.prefix}-{role}-{number}", cpu_usage=cpu, mem_usage=memory)
            for role, usages in roles.items()
            for number, (cpu, memory) in enumerate(usages)
        ]
        for _ in range(times):
            self.report(runtime_info=brain.RuntimeInfo(step, pods, time, speed))
        return self

    def request(self, **roles):
        """Each role is (count, cores, bytes)."""
        groups = {
            role: {"count": count, "node_resource": {"cpu": cpu, "memory": memory / MIB}}
            for role, (count, cpu, memory) in roles.items()
        }
        return self.report(resource=json.dumps({"node_group_resources": groups}))

    def end(self, reason="Completed"):
        return self.report(job_exit_reason=reason)

    def metrics(self):
        reply = self.wire.call("/brain.Brain/get_job_metrics", brain.JobMetricsRequest(self.id))
        return json.loads(brain.JobMetricsResponse.parse(reply).job_metrics)

    def subject(self, *pods):
        return brain.OptimizeJobMeta(self.id, state=brain.JobState(pods={p.name: p for p in pods}))

    def plan(self, stage, *pods, config=None):
        """Each group's and pod's (count, cores, bytes); None for no plan."""
        reply = self.wire.optimize(stage, self.subject(*pods), config=config)
        assert reply.response.success
        if not reply.job_optimize_plans:
            return None
        planned = reply.job_optimize_plans[0].resource
        return {
            name: (group.count, group.resource.cpu, group.resource.memory)
            for name, group in planned.task_group_resources.items()
        } | {name: (0, pod.cpu, pod.memory) for name, pod in planned.pod_resources.items()}


def publish(stack, *events):
    """Put events on the bus, and return once brain-service has handled all that it holds."""

    async def send():
        connection = await nats.connect(stack.nats_url)
        stream = connection.jetstream()
        last = {"job": 0, "experiment": 0}
        for event in events:
            stored = await stream.publish(event.nats_subject, event.to_json("test"))
            last[event.type.partition(".")[0]] = stored.seq
        for topic, sequence in last.items():
            while True:
                state = await stream.consumer_info("TRIMTAB", f"trimtab-brain-{topic}")
                # A consumer counts a message as pending only a moment after it is stored.
                is_delivered = state.delivered.stream_seq >= sequence
                if is_delivered and not (state.num_pending or state.num_ack_pending):
                    break
                await asyncio.sleep(0.05)
        await connection.close()

    asyncio.run(asyncio.wait_for(send(), 60))
