"""What is added to a pod that asks for the launcher. `trimtab_setup/in_pod` has what then runs.

An init container copies the launcher, with a Python and a libc of its own, into a volume. A
container that gives a command gets the launcher in front of it. One that leaves its command to its
image gets PYTHONPATH, by which its first Python starts again under the launcher.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from trimtab_collector.kubernetes.statuses import Object
from trimtab_collector.kubernetes.templates import command_of, main_container
from trimtab_core.errors import InvalidInputError
from trimtab_core.switches import NO
from trimtab_core.tls import CA_FILE
from trimtab_core.units import parse_quantity
from trimtab_runtime.access.service_accounts import AUDIENCE

ANNOTATION = "trimtab/inject"
# Says why a pod that asked got nothing, since a warning would reach only its controller.
REFUSAL = "trimtab/not-injected"

_NAME = "trimtab-launcher"
_TOKEN_VOLUME = "trimtab-token"
_FOLDER = "/.trimtab"
_TOKEN_FOLDER = "/.trimtab-token"
_RUN = f"{_FOLDER}/run"
_TOKEN_SECONDS = 24 * 3600
_IMAGE_USER = 10001
# The launcher's memory and files count as the container's, and must not be what gets it killed.
_LEAST_LIMITS = {"memory": "256Mi", "ephemeral-storage": "512Mi"}
# These refuse to run unless they are a container's first process.
_INIT_SYSTEMS = ("init", "systemd")
# What makes the pod run as it would without us comes first, and a failure is never the pod's.
_COPY = f"""umask 022
printf %s "$AUTHORITY" >{_FOLDER}/ca.crt
cd /opt/trimtab-pod && cp -R --preserve=timestamps sh run boot launcher {_FOLDER} &&
    touch {_FOLDER}/ready
exit 0"""
_SAVE_PYTHONPATH = 'umask 022; printf %s "$PYTHONPATH" >"$0"; exit 0'


@dataclass(frozen=True)
class Source:
    """Where the launcher comes from, and where it reports."""

    image: str
    host: str
    # The PEM text by which the services are trusted. Empty without TLS.
    authority: str = ""
    # A pod must have one of these to pull the image, and must not ask for another architecture.
    pull_secrets: Sequence[str] = ()
    architecture: str = ""


def without_launcher(command: list[str]) -> list[str]:
    return command[1:] if command[:1] == [_RUN] else command


def patch_for(pod: Object, wanted: str, job: str, source: Source) -> list[dict[str, Any]]:
    """A JSON patch. `wanted` is the annotation's value: "true", or the names of containers."""
    volumes = {each["name"] for each in pod["spec"].get("volumes") or ()}
    if wanted.lower() in ("", *NO) or _NAME in volumes:
        return []
    try:
        spec = _injected(pod, wanted, job, source)
    except InvalidInputError as error:
        annotations = {**(pod["metadata"].get("annotations") or {}), REFUSAL: str(error)}
        return [{"op": "add", "path": "/metadata/annotations", "value": annotations}]
    return [
        {"op": "add", "path": f"/spec/{part}", "value": spec[part]}
        for part in ("initContainers", "containers", "volumes")
    ]


def _injected(pod: Object, wanted: str, job: str, source: Source) -> Object:
    spec = copy.deepcopy(pod["spec"])
    chosen = _choose(spec["containers"], wanted, pod["metadata"].get("annotations") or {})
    _check_pod(spec, source)
    for container in chosen:
        _check_container(spec, container)
    added = [
        _init_container(spec, chosen[0], _NAME, source.image, ["sh", "-c", _COPY])
        | {"env": [{"name": "AUTHORITY", "value": source.authority}]}
    ]
    for number, container in enumerate(chosen):
        if container.get("command"):
            container["command"].insert(0, _RUN)
        else:
            added.append(_start_through_python(spec, container, number))
        _connect(container, job, source)
    token = {"audience": AUDIENCE, "expirationSeconds": _TOKEN_SECONDS, "path": "token"}
    spec["initContainers"] = [*added, *(spec.get("initContainers") or ())]
    spec["volumes"] = [
        *(spec.get("volumes") or ()),
        {"name": _NAME, "emptyDir": {}},
        {"name": _TOKEN_VOLUME, "projected": {"sources": [{"serviceAccountToken": token}]}},
    ]
    return dict(spec)


def _choose(containers: Sequence[Any], wanted: str, annotations: Object) -> list[Any]:
    by_name = {each["name"]: each for each in containers}
    if wanted.lower() == "true":
        # A service mesh that puts its proxy first names the pod's own container here.
        default = by_name.get(annotations.get("kubectl.kubernetes.io/default-container"))
        return [default or main_container(containers)]
    names = dict.fromkeys(name.strip() for name in wanted.split(","))
    if not names.keys() <= by_name.keys():
        raise InvalidInputError(
            f"{ANNOTATION}: {wanted[:100]!r} must be true, false, or some of the containers "
            f"{', '.join(by_name)}"
        )
    return [by_name[name] for name in names]


def _check_pod(spec: Object, source: Source) -> None:
    selector = spec.get("nodeSelector") or {}
    if "windows" in ((spec.get("os") or {}).get("name"), selector.get("kubernetes.io/os")):
        raise InvalidInputError("the launcher runs only on Linux")
    architecture = selector.get("kubernetes.io/arch", source.architecture)
    if source.architecture and architecture != source.architecture:
        raise InvalidInputError(
            f"Trimtab runs on {source.architecture}; set its TRIMTAB_INJECT_IMAGE to an image that "
            f"is for {architecture} as well"
        )
    secrets = {each.get("name") for each in spec.get("imagePullSecrets") or ()}
    if source.pull_secrets and secrets.isdisjoint(source.pull_secrets):
        raise InvalidInputError(
            f"imagePullSecrets: add {source.pull_secrets[0]}, with which {source.image} is pulled, "
            "or set Trimtab's TRIMTAB_INJECT_IMAGE to an image that needs none"
        )
    if _TOKEN_VOLUME in {each["name"] for each in spec.get("volumes") or ()}:
        raise InvalidInputError(f"volumes: the launcher needs the name {_TOKEN_VOLUME}; change it")


def _check_container(spec: Object, container: Object) -> None:
    name = container["name"]
    for holder in (container, spec):
        limits = (holder.get("resources") or {}).get("limits") or {}
        for resource, least in _LEAST_LIMITS.items():
            limit = parse_quantity(limits.get(resource, least), resource)
            if limit < parse_quantity(least, resource):
                raise InvalidInputError(
                    f"{name}: its {resource} limit leaves no room for the launcher; "
                    f"make it {least} or more"
                )
    program = PurePosixPath("".join(command_of(container)[:1])).name
    if program == "trimtab" or program in _INIT_SYSTEMS:
        raise InvalidInputError(f"{name}: {program} is left to start the job by itself")
    if not container.get("command") and (spec.get("shareProcessNamespace") or spec.get("hostPID")):
        raise InvalidInputError(
            f"{name}: among shared processes the job cannot be told from a probe; give its command"
        )


def _init_container(
    spec: Object, like: Object, name: str, image: str, command: list[str]
) -> dict[str, Any]:
    """It asks for what `like` does, so the pod's total, its quota and its QoS class stay."""
    resources = {
        part: {
            key: amount
            for key, amount in amounts.items()
            if key in ("cpu", "memory", "ephemeral-storage")
        }
        for part, amounts in (like.get("resources") or {}).items()
        if part in ("requests", "limits")
    }
    inherited = {**(spec.get("securityContext") or {}), **(like.get("securityContext") or {})}
    return {
        "name": name,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": command,
        "workingDir": "/",
        "resources": resources,
        "volumeMounts": [{"name": _NAME, "mountPath": _FOLDER}],
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": inherited.get("runAsUser") or _IMAGE_USER,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }


def _start_through_python(spec: Object, container: Any, number: int) -> dict[str, Any]:
    """Sets PYTHONPATH. That hides the image's own, which the returned init container saves."""
    saved = f"{_FOLDER}/pythonpath-{number}"
    command = [f"{_FOLDER}/sh", "-c", _SAVE_PYTHONPATH, saved]
    saver = _init_container(spec, container, f"{_NAME}-{number}", container["image"], command)
    saver |= {k: container[k] for k in ("env", "envFrom", "imagePullPolicy") if k in container}
    variables = container.get("env") or []
    # Any that the pod sets stays for the sake of variables that refer to it. The last one holds.
    container["env"] = [
        *variables,
        {"name": "PYTHONPATH", "value": f"{_FOLDER}/boot"},
        {"name": "TRIMTAB_SAVED_PYTHONPATH", "value": saved},
    ]
    return saver


def _connect(container: Any, job: str, source: Source) -> None:
    """What the pod sets itself stays."""
    variables = {
        "TRIMTAB_POD_JOB": job,
        "TRIMTAB_HOST": source.host,
        "TRIMTAB_TOKEN_FILE": f"{_TOKEN_FOLDER}/token",
        **({CA_FILE: f"{_FOLDER}/ca.crt"} if source.authority else {}),
    }
    own = container.get("env") or []
    taken = {each["name"] for each in own}
    container["env"] = [
        *own,
        *({"name": name, "value": value} for name, value in variables.items() if name not in taken),
    ]
    container["volumeMounts"] = [
        *(container.get("volumeMounts") or ()),
        {"name": _NAME, "mountPath": _FOLDER, "readOnly": True},
        {"name": _TOKEN_VOLUME, "mountPath": _TOKEN_FOLDER, "readOnly": True},
    ]
