"""Finds the pod templates in a job of any kind, and what they run and ask for."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from trimtab_collector.kubernetes.statuses import Object
from trimtab_protos.trimtab.collector.v1 import TemplateContainer

RAY_HEAD = "head"
RAY_SUBMITTER = "submitter"
# Kubeflow Trainer's name for both the Job and the container that train.
_TRAINER = "node"
_ROLE_OF_FIELD = {"headGroupSpec": RAY_HEAD, "submitterPodTemplate": RAY_SUBMITTER}
# The names that Kubeflow's and Ascend's operators require of the container that trains.
_TRAINING_CONTAINERS = ("pytorch", "ascend", _TRAINER)
# Every event of a run carries these.
_MAX_CONTAINERS = 32


class _Template(NamedTuple):
    role: str
    # The JSON pointer to the pod's spec, and those to the names of list items on the way.
    path: str
    names: Mapping[str, str]
    containers: Sequence[Object]


def main_container(containers: Sequence[Object]) -> Object:
    """The one that does a pod's work, going by its name and then by its accelerators."""

    def rank(container: Object) -> tuple[bool, bool]:
        limits = (container.get("resources") or {}).get("limits") or {}
        return container.get("name") in _TRAINING_CONTAINERS, any("/" in key for key in limits)

    return max(containers, key=rank)


def command_of(container: Object) -> list[str]:
    return [*map(str, container.get("command") or ()), *map(str, container.get("args") or ())]


def read_command(found: Object) -> list[str]:
    """These kinds' first pods may only fetch data or start a server. Others give nothing here."""
    spec = found.get("spec") or {}
    match found["kind"]:
        case "RayJob":
            return str(spec.get("entrypoint") or "").split()
        case "TrainJob":
            return command_of(spec.get("trainer") or {})
        case "JobSet":
            # A replicated job can depend only on those before it, so the last one is the work.
            last = list(_templates(spec, "/spec", "", {}))[-1:]
            return command_of(main_container(last[0].containers)) if last else []
    return []


def read_containers(found: Object) -> list[TemplateContainer]:
    spec = found.get("spec") or {}
    if found["kind"] == "TrainJob":
        # Without this field its runtime sets the resources, which the field would replace whole.
        asked = (spec.get("trainer") or {}).get("resourcesPerNode")
        path = "/spec/trainer/resourcesPerNode"
        return [_container(_TRAINER, _TRAINER, path, asked, {})] if asked else []
    containers = []
    for role, path, names, listed in _templates(spec, "/spec", "", {}):
        main = main_container(listed)
        for index, each in sorted(enumerate(listed), key=lambda item: item[1] is not main):
            name, at = str(each.get("name", "")), f"{path}/containers/{index}"
            named = {**names, f"{at}/name": name}
            containers.append(
                _container(role, name, f"{at}/resources", each.get("resources"), named)
            )
    return containers[:_MAX_CONTAINERS]


def _container(
    role: str, name: str, path: str, resources: Object | None, names: Mapping[str, str]
) -> TemplateContainer:
    requests, limits = (
        {key: str(amount) for key, amount in ((resources or {}).get(part) or {}).items()}
        for part in ("requests", "limits")
    )
    return TemplateContainer(role, name, path, resources is not None, requests, limits, dict(names))


def _templates(
    value: object, path: str, role: str, names: Mapping[str, str]
) -> Iterator[_Template]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            keys = item.keys() & {"name", "groupName"} if isinstance(item, dict) else ()
            # Ray's groups have only the second. JobSet's jobs have both, and go by the first.
            if key := "name" if "name" in keys else next(iter(keys), ""):
                at, name = f"{path}/{index}", str(item[key])
                yield from _templates(item, at, name.lower(), {**names, f"{at}/{key}": name})
    elif isinstance(value, dict) and value.get("containers") and path.endswith("/spec"):
        yield _Template(role, path, names, value["containers"])
    elif isinstance(value, dict):
        is_by_role = path.lower().endswith("replicaspecs")
        for key, item in value.items():
            inner = key.lower() if is_by_role else _ROLE_OF_FIELD.get(key, role)
            escaped = key.replace("~", "~0").replace("/", "~1")
            yield from _templates(item, f"{path}/{escaped}", inner, names)
