"""Which algorithms answer each of the master's stages, in the shape that the master reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from trimtab_brain.compat.dlrover.decisions import model, ps, workers
from trimtab_brain.compat.dlrover.decisions.model import PS, WORKER, Allotment, Job, Node
from trimtab_brain.compat.dlrover.decisions.options import Options, Phase
from trimtab_core.units import format_bytes

# An algorithm takes the job, the jobs similar to it (newest first) and the settings, and changes
# none of them. Its function's name is recorded in each plan.
Algorithm = Callable[[Job, Sequence[Job], Options], model.Proposal | None]


class Stage(StrEnum):
    CREATE = "job_stage_create"
    PS_INITIAL = "job_stage_ps_initial"
    WORKER_INITIAL = "job_stage_worker_initial"
    RUNNING = "job_stage_running"
    PS_RUNNING = "job_stage_ps_running"
    WORKER_RUNNING = "job_stage_worker_running"
    # For a request that names no stage.
    ANY_RUNNING = "job_stage_any_running"


# Of each inner tuple, the first algorithm that has something to say is used.
_ROUTES: dict[Stage, Sequence[Sequence[Algorithm]]] = {
    Stage.CREATE: ((workers.worker_create,), (ps.ps_create, ps.ps_cold_create)),
    Stage.PS_INITIAL: ((ps.ps_init_adjust,),),
    Stage.WORKER_INITIAL: ((workers.worker_running,),),
    Stage.RUNNING: ((ps.hot_ps, ps.ps_util),),
    Stage.PS_RUNNING: ((ps.hot_ps, ps.ps_util),),
    Stage.WORKER_RUNNING: ((workers.worker_running,),),
    Stage.ANY_RUNNING: ((ps.hot_ps, ps.ps_util, workers.worker_running),),
}


@dataclass
class Decision:
    algorithms: list[str] = field(default_factory=list)
    groups: dict[str, Allotment] = field(default_factory=dict)
    pods: dict[str, Allotment] = field(default_factory=dict)
    reasons: list[str] = field(default_factory=list)

    def add(self, algorithm: Algorithm, proposal: model.Proposal) -> None:
        self.algorithms.append(algorithm.__name__)
        self.groups.update(proposal.groups)
        self.pods.update(proposal.pods)
        self.reasons += [f"{algorithm.__name__}: {reason}" for reason in proposal.reasons]

    def keep_worker_memory(self, least: float) -> None:
        """Keep the memory given after an OOM, since samples miss the peak that caused it."""
        group = self.groups.get(WORKER)
        if group and 0 < group.memory < least:
            self.groups[WORKER] = replace(group, memory=least)
            self.reasons.append(f"workers keep the {format_bytes(least)} given after an OOM")

    def cap(self, cpu: float, memory: float) -> None:
        for allotments in (self.groups, self.pods):
            for name, wanted in allotments.items():
                allotments[name] = replace(
                    wanted, cpu=min(wanted.cpu, cpu), memory=min(wanted.memory, memory)
                )
                if allotments[name] != wanted:
                    self.reasons.append(
                        f"{name} is capped below the {wanted.cpu:g} cores and "
                        f"{format_bytes(wanted.memory)} that it should have"
                    )


def decide(stage: Stage, job: Job, similar: Sequence[Job], options: Options) -> Decision:
    by_stage = Phase.INITIAL if stage is Stage.WORKER_INITIAL else Phase.STABLE
    options = replace(options, phase=options.phase or by_stage)
    # A failed job shows where it stopped, and not what it needed.
    sound = [other for other in similar if other.completed or not other.exit_reason]
    decision = Decision()
    for alternatives in _ROUTES[stage]:
        for algorithm in alternatives:
            if proposal := algorithm(job, sound, options):
                decision.add(algorithm, proposal)
                break
    return decision


def recover(
    killed: Sequence[Node], job: Job, similar: Sequence[Job], options: Options, planned_ps: float
) -> Decision:
    """Answer an OOM, always with more than the pod had. `planned_ps` is the PS's last plan."""
    decision = Decision()
    last = job.samples[-1].memory if job.samples else {}
    if others := [node for node in killed if node.role != PS]:
        had = max(
            job.last_planned_worker_memory,
            *(max(node.memory, model.highest(last.get(node.role, {}))) for node in others),
        )
        job = replace(job, last_planned_worker_memory=had or options.worker_cold_memory)
        if proposal := workers.worker_create_oom(job, similar, options):
            decision.add(workers.worker_create_oom, proposal)
    if servers := [node for node in killed if node.role == PS]:
        proposal = ps.ps_oom(job, similar, options) or model.Proposal([])
        group, pods, reasons = proposal.groups.get(PS, Allotment()), {}, list(proposal.reasons)
        for node in servers:
            used = last.get(PS, {}).get(-1 if node.id is None else node.id, 0.0)
            had = max(node.memory or planned_ps, used) or options.ps_cold_memory
            # The master reads only this pod's memory, so more PS alone would cure nothing.
            factor = 2 if had < ps.LARGE_MEMORY else 1 + options.ps_memory_margin
            is_cure = not group.count and group.memory > had
            pods[node.name] = Allotment(memory=group.memory if is_cure else had * factor)
            reasons.append(f"{node.name} ran out of memory with {format_bytes(had)}")
        decision.add(ps.ps_oom, model.Proposal(reasons, {PS: group} if group.count else {}, pods))
    return decision
