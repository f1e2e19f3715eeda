"""Kubernetes' pod and Job specs, as far as a runner other than Kubernetes needs them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal

from trimtab_core.errors import InvalidInputError
from trimtab_core.names import closest
from trimtab_core.units import parse_bytes, parse_quantity
from trimtab_experiments.workload import Container, Pod, Probe, Resources
from trimtab_manifests.reading.fields import Field

GPU = "nvidia.com/gpu"
_STANDARD_RESOURCES = ("cpu", "memory", "storage", "ephemeral-storage")
_MAX_CONTAINERS = 16


def read_pod(spec: Field, facts: Mapping[str, str] | None = None) -> Pod:
    """`facts` has what a variable's `fieldRef` may ask for, such as metadata.namespace."""
    main, init = spec["containers"].required().items(), spec["initContainers"].items()
    if len(main) + len(init) > _MAX_CONTAINERS:
        spec["containers"].refuse(f"a pod may have at most {_MAX_CONTAINERS} containers")
    return Pod(
        [_read_container(each, facts or {}) for each in main],
        [_read_container(each, facts or {}) for each in init],
    )


def read_job(spec: Field, facts: Mapping[str, str] | None = None) -> Pod:
    pod = read_pod(spec["template"].required()["spec"].required(), facts)
    return replace(pod, retries=spec["backoffLimit"].integer() or 0)


def declared_port(spec: Field) -> int | None:
    ports = [port for each in spec["containers"].items() for port in each["ports"].items()]
    numbers = [port["containerPort"].required().integer(1) for port in ports]
    for port, number in zip(ports, numbers, strict=True):
        if (number or 0) > 65535:
            port["containerPort"].refuse(f"{number} is not a port")
    return numbers[0] if numbers else None


def check_resource_name(name: str, path: str) -> None:
    if name in _STANDARD_RESOURCES or "/" in name or name.startswith("hugepages-"):
        return
    close = closest(name, (*_STANDARD_RESOURCES, "gpu"), cutoff=0.5)
    meant = GPU if close == "gpu" else close
    cure = f"did you mean {meant}?" if meant else f"use cpu, memory, storage or {GPU}"
    raise InvalidInputError(f"{path}: {name[:60]!r} is not a resource; {cure}")


def resource_amount(name: str, text: str, path: str) -> Decimal:
    amount = parse_quantity(text[:100], path)
    if amount < 0:
        raise InvalidInputError(f"{path}: {text[:60]!r} is negative; give 0 or more")
    if name == "memory" and amount:
        parse_bytes(text, path)
    if name == GPU and amount != amount.to_integral_value():
        raise InvalidInputError(f"{path}: {text!r} must be a whole number of GPUs")
    return amount


def _read_container(container: Field, facts: Mapping[str, str]) -> Container:
    name = container["name"].required().text()
    command = container["command"].texts()
    if not (container["image"].text() or command):
        container["image"].refuse("is required, unless there is a command")
    resources, cluster_only = _read_resources(container["resources"])
    variables = []
    for variable in container["env"].items():
        key = variable["name"].required().text()
        if "=" in key:
            variable["name"].refuse("must not hold =")
        fact = variable["valueFrom"]["fieldRef"]["fieldPath"].text()
        if variable["valueFrom"] and fact not in facts:
            cluster_only.append(f"variable {key} (valueFrom)")
        else:
            variables.append((key, facts.get(fact, variable["value"].text())))
    cluster_only += [f"volume {each['name'].text()}" for each in container["volumeMounts"].items()]
    cluster_only += [key for key in ("envFrom", "workingDir") if container[key]]
    return Container(
        name=name,
        image=container["image"].text() or name,
        command=command,
        arguments=container["args"].texts(),
        variables=variables,
        resources=resources,
        probe=_read_probe(container["readinessProbe"] or container["startupProbe"]),
        cluster_only=cluster_only,
    )


def _read_resources(field: Field) -> tuple[Resources, list[str]]:
    requests, limits = (
        {name: _amount(name, value) for name, value in field[part].entries() if value}
        for part in ("requests", "limits")
    )
    field.only("requests", "limits", "claims")
    for name in requests.keys() & limits.keys():
        if requests[name] > limits[name]:
            field["requests"][name].refuse("exceeds the limit; lower it, or raise the limit")
    # As in Kubernetes, a limit alone is also the request.
    asked = limits | requests
    resources = Resources(
        cores=float(asked.get("cpu", 0)),
        memory_bytes=math.ceil(asked.get("memory", 0)),
        memory_limit_bytes=math.ceil(limits.get("memory", 0)),
        gpus=int(asked.get(GPU, 0)),
        cores_limit=float(limits.get("cpu", 0)),
    )
    return resources, [f"resource {name}" for name in asked if name not in ("cpu", "memory", GPU)]


def _amount(name: str, value: Field) -> Decimal:
    check_resource_name(name, value.path)
    return resource_amount(name, value.text(), value.path)


def _read_probe(probe: Field) -> Probe:
    http = probe["httpGet"]
    return Probe(
        http_path=(http["path"].text() or "/") if http else "",
        http_headers={h["name"].text(): h["value"].text() for h in http["httpHeaders"].items()},
        https=http["scheme"].text().upper() == "HTTPS",
        command=probe["exec"]["command"].texts(),
    )
