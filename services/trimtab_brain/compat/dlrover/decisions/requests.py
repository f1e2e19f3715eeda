"""Checks an `optimize` request, and reads what it says of a job's pods."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from trimtab_brain.compat.dlrover.decisions import model
from trimtab_brain.compat.dlrover.decisions.model import PS, ROLES, WORKER, Node, Sample
from trimtab_brain.compat.dlrover.decisions.reports import MAX_BYTES, MAX_CORES, check_data_store
from trimtab_brain.compat.dlrover.decisions.stages import Stage
from trimtab_core.errors import InvalidInputError, LimitExceededError
from trimtab_core.names import check_identifier
from trimtab_protos import brain

_STAGELESS_PROCESSOR = "base_optimize_processor"
_PROCESSORS = ("running_training_job_optimize_request_processor", _STAGELESS_PROCESSOR)
_STAGES = [stage for stage in Stage if stage is not Stage.ANY_RUNNING]
_MAX_JOBS = 256


def check_request(request: brain.OptimizeRequest) -> None:
    config = request.config or brain.OptimizeConfig()
    check_data_store(config.data_store, "config.data_store")
    if config.brain_processor not in ("", *_PROCESSORS):
        raise InvalidInputError(
            f"config.brain_processor: {config.brain_processor[:80]!r} must be "
            + " or ".join(_PROCESSORS)
        )
    is_stageless = not request.type and config.brain_processor == _STAGELESS_PROCESSOR
    if not (is_stageless or request.type in _STAGES):
        raise InvalidInputError(f"type: {request.type[:80]!r} must be one of {', '.join(_STAGES)}")
    if not request.jobs:
        raise InvalidInputError("jobs: name at least one")
    if len(request.jobs) > _MAX_JOBS:
        raise LimitExceededError(f"jobs: send at most {_MAX_JOBS} in one request")
    for index, job in enumerate(request.jobs):
        check_identifier(job.uid, f"jobs[{index}].uid")
        for key, pod in (job.state.pods if job.state else {}).items():
            where = f"jobs[{index}].state.pods"
            name = check_identifier(pod.name or key, where)
            for amount in filter(None, (pod.resource, pod.used_resource)):
                if not (0 <= amount.cpu < MAX_CORES and 0 <= amount.memory < MAX_BYTES):
                    raise InvalidInputError(
                        f"{where}: {name!r} has cpu {amount.cpu} and memory {amount.memory}; "
                        "give cores and bytes, finite and from 0"
                    )


def stated_nodes(state: brain.JobState, stage: str) -> list[Node]:
    nodes = []
    for key, pod in state.pods.items():
        name, request = pod.name or key, pod.resource or brain.PodResource()
        parsed = model.parse_pod_name(name)
        # The master reports a PS's OOM in one stage, and any other pod's in another.
        role = parsed.role if parsed else PS if stage == Stage.PS_INITIAL else WORKER
        role = pod.type.lower() if pod.type.lower() in ROLES else role
        nodes.append(Node(name, role, request.cpu, request.memory, not pod.is_oom, pod.is_oom))
    return nodes


def stated_samples(state: brain.JobState) -> list[Sample]:
    """One sample, if the request says what its pods use."""
    pods = [
        (parsed.role, parsed.id, used.cpu, float(used.memory))
        for key, pod in state.pods.items()
        if (used := pod.used_resource) and (parsed := model.parse_pod_name(pod.name or key))
    ]
    speed = state.speed if 0 < state.speed < MAX_BYTES else 0.0
    return [Sample.of(pods, speed, 0, state.timestamp)] if pods else []


def merge_nodes(*least_trusted_first: Iterable[Node]) -> list[Node]:
    merged: dict[tuple[str, int | str], Node] = {}
    for nodes in least_trusted_first:
        for node in nodes:
            key = (node.role, node.name if node.id is None else node.id)
            known = merged.get(key, node)
            merged[key] = replace(
                node, cpu=node.cpu or known.cpu, memory=node.memory or known.memory
            )
    return list(merged.values())


def with_requests(killed: Sequence[Node], nodes: Sequence[Node]) -> list[Node]:
    """A killed pod whose own request is unknown is taken to be like the largest of its role."""
    by_name = {node.name: node for node in nodes}
    largest = {node.role: node.memory for node in sorted(nodes, key=lambda node: node.memory)}
    return [
        replace(node, memory=by_name.get(node.name, node).memory or largest.get(node.role, 0))
        for node in killed
    ]
