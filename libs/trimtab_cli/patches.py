"""Turns advice into a patch for the Kubernetes object that ran the job."""

import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from trimtab_core.errors import InvalidInputError, WrongStateError
from trimtab_core.units import parse_quantity
from trimtab_protos.trimtab.brain.v1 import Advice, RoleAdvice
from trimtab_protos.trimtab.collector.v1 import KubernetesOwner, TemplateContainer

# The API server or the operator refuses to change these kinds' resources once they exist.
_IMMUTABLE = ("Job", "JobSet", "TrainJob")


@dataclass
class Patch:
    # A strategic merge patch, or for a custom resource, which takes none, a JSON patch.
    content: Any
    notes: list[str] = field(default_factory=list)


def patch_for(
    advice: Advice, owner: KubernetesOwner | None, role: str | None, container: str | None
) -> Patch:
    """`owner` is that of the job's latest run, if a cluster ran it."""
    if not advice.roles:
        raise WrongStateError(f"{advice.job} has no history yet, so there is nothing to patch")
    if owner is None or owner.api_version == "batch/v1":
        return _merge_patch(advice, owner, role, container)
    return _json_patch(advice, owner, role, container)


def _merge_patch(
    advice: Advice, owner: KubernetesOwner | None, role: str | None, name: str | None
) -> Patch:
    chosen, notes = choose_role(advice, role), list[str]()
    _require_figure(advice.job, chosen)
    if owner and owner.containers:
        container = _choose_container(owner.containers, name, notes)
    else:
        words = re.findall(r"[a-z0-9]+", (chosen.role or advice.job.partition("/")[2]).lower())
        container = TemplateContainer(name=name or "-".join(words)[:63].rstrip("-") or "main")
        if name is None:
            notes.append(f"patching the container {container.name}; name another with --container")
    entry = {"name": container.name, "resources": _resources(chosen, container, notes)}
    content: dict[str, Any] = {"spec": {"template": {"spec": {"containers": [entry]}}}}
    if owner:
        content = {"spec": {"jobTemplate": content}} if owner.cron_job else content
        notes.append(_how_to_apply(owner))
    return Patch(content, notes)


def _json_patch(
    advice: Advice, owner: KubernetesOwner, role: str | None, name: str | None
) -> Patch:
    """Each change follows tests, so that it fails rather than change another container."""
    templated = {each.role for each in owner.containers}
    roles = advice.roles if role is None else [choose_role(advice, role)]
    patchable = [each for each in roles if each.role in templated]
    if not patchable:
        cure = "its TrainingRuntime does, so edit that" if owner.kind == "TrainJob" else "edit it"
        raise WrongStateError(
            f"the {owner.kind} {owner.name} sets no resources for "
            f"{', '.join(repr(each.role) for each in roles)}; {cure}"
        )
    sized = [each for each in patchable if each.memory_bytes is not None]
    _require_figure(advice.job, (sized or patchable)[0])
    notes = [f"the role {each.role} is left as it is" for each in roles if each not in sized]
    steps: list[dict[str, Any]] = []
    for each in sized:
        containers = [one for one in owner.containers if one.role == each.role]
        container = _choose_container(containers, name, notes)
        steps += _steps(container, _resources(each, container, notes))
    return Patch(steps, [*dict.fromkeys(notes), _how_to_apply(owner, "--type=json")])


def _steps(container: TemplateContainer, wanted: dict[str, dict[str, str]]) -> list[dict[str, Any]]:
    def step(op: str, path: str, value: object) -> dict[str, Any]:
        return {"op": op, "path": path, "value": value}

    steps = [step("test", path, name) for path, name in sorted(container.names.items())]
    if not container.has_resources:
        # Testing for null passes only while the field is still absent.
        return [*steps, step("test", container.path, None), step("add", container.path, wanted)]
    for part, amounts in wanted.items():
        path = f"{container.path}/{part}"
        if getattr(container, part):
            steps += [step("add", f"{path}/{key}", amount) for key, amount in amounts.items()]
        else:
            steps += [step("test", path, None), step("add", path, amounts)]
    return steps


def _resources(
    advice: RoleAdvice, container: TemplateContainer, notes: list[str]
) -> dict[str, dict[str, str]]:
    if advice.memory_leak_bytes_per_hour:
        notes.append("the job leaks memory, so a longer run will outgrow this; mend the leak")
    if advice.memory_capped or advice.cpu_capped:
        notes.append("a cap holds this below what the job should have")
    if advice.from_other_commands:
        notes.append(
            "no run has succeeded with this command, so this is a guess from other commands"
        )
    assert advice.memory_bytes is not None
    memory = {"memory": f"{advice.memory_bytes // 2**20}Mi"}
    if not advice.cpu_cores:
        return {"requests": memory, "limits": dict(memory)}
    millicores = max(1, round(advice.cpu_cores * 1000))
    limit = container.limits.get("cpu")
    # Kubernetes refuses a pod that requests more than its limit.
    if limit and millicores > (most := math.ceil(parse_quantity(limit, "limits.cpu") * 1000)):
        notes.append(f"{container.name} could use more than its CPU limit of {limit}; raise that")
        millicores = most
    return {"requests": {"cpu": f"{millicores}m", **memory}, "limits": memory}


def choose_role(advice: Advice, wanted: str | None) -> RoleAdvice:
    matching = [role for role in advice.roles if wanted in (None, role.role)]
    if len(matching) != 1:
        names = ", ".join(repr(role.role) for role in advice.roles)
        raise InvalidInputError(f"--role: choose one of the roles of {advice.job}: {names}")
    return matching[0]


def _choose_container(
    containers: Sequence[TemplateContainer], name: str | None, notes: list[str]
) -> TemplateContainer:
    found = next((each for each in containers if name in (None, each.name)), None)
    if found is None:
        names = ", ".join(each.name for each in containers)
        raise InvalidInputError(f"--container: choose one of the pod's containers: {names}")
    if len(containers) > 1:
        notes.append(
            f"{found.name} gets what its whole pod needs; the other containers keep theirs"
        )
    return found


def _require_figure(job: str, advice: RoleAdvice) -> None:
    if advice.memory_bytes is None and advice.memory_leak_bytes_per_hour:
        raise WrongStateError(
            f"{job} leaks memory and would outgrow any size, so there is nothing to patch; "
            "mend the leak, which `trimtab diagnose` shows"
        )
    if advice.memory_bytes is None:
        raise WrongStateError(
            f"no run of {job} has shown what it needs, so there is nothing to patch; "
            "let one finish first"
        )


def _how_to_apply(owner: KubernetesOwner, *flags: str) -> str:
    if owner.cron_job:
        target = ["-n", owner.namespace, "cronjob", owner.cron_job]
    elif owner.kind in _IMMUTABLE:
        target = ["--local", "-o", "yaml", "-f", "MANIFEST"]
    else:
        kind = f"{owner.kind.lower()}.{owner.api_version.partition('/')[0]}"
        target = ["-n", owner.namespace, kind, owner.name]
    return f"apply it with: kubectl patch {shlex.join([*target, *flags])} --patch-file FILE"
