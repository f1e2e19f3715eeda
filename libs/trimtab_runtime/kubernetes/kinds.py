"""Kubernetes' objects, their kinds, and their paths in the API."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from trimtab_core.errors import InvalidInputError

Object = dict[str, Any]
# An object's namespace and name.
Key = tuple[str, str]


@dataclass(frozen=True)
class Kind:
    api_version: str
    name: str
    plural: str
    namespaced: bool = True

    def path(self, namespace: str = "", name: str = "", *subresource: str) -> str:
        """Without a namespace, the path for all of them. Each part stays one segment."""
        scope = ["namespaces", namespace] if namespace and self.namespaced else []
        return api_path(self.api_version, *scope, self.plural, *filter(None, [name]), *subresource)


CONFIG_MAP = Kind("v1", "ConfigMap", "configmaps")
DEPLOYMENT = Kind("apps/v1", "Deployment", "deployments")
JOB = Kind("batch/v1", "Job", "jobs")
NAMESPACE = Kind("v1", "Namespace", "namespaces", namespaced=False)
NODE = Kind("v1", "Node", "nodes", namespaced=False)
POD = Kind("v1", "Pod", "pods")
SERVICE = Kind("v1", "Service", "services")
SERVICE_ACCOUNT = Kind("v1", "ServiceAccount", "serviceaccounts")


def key_of(found: Object) -> Key:
    return found["metadata"].get("namespace", ""), found["metadata"]["name"]


def api_path(api_version: str, *parts: str) -> str:
    group = api_version.split("/", 1)
    segments = ["apis" if len(group) == 2 else "api", *group, *parts]
    if bad := [segment for segment in segments if segment in ("", ".", "..") or "/" in segment]:
        raise InvalidInputError(f"{bad[0]!r} cannot be part of a Kubernetes name; change it")
    return "".join(f"/{quote(segment, safe=':')}" for segment in segments)
