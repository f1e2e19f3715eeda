"""The kinds of resource that are ours. k8s/crds defines them."""

from collections.abc import Mapping
from typing import Any

from trimtab_core.errors import InvalidInputError
from trimtab_core.terms import BENCHMARK
from trimtab_manifests.cpe.manifest import API_VERSION
from trimtab_manifests.cpe.operators import OPERATOR
from trimtab_manifests.morphling.manifest import API_VERSIONS, EXPERIMENT, LLM_VERSION, TRIAL
from trimtab_runtime.kubernetes import Kind, key_of


def _kind(api_version: str, name: str) -> Kind:
    return Kind(api_version, name, f"{name.lower()}s")


OPERATOR_KIND = _kind(API_VERSION, OPERATOR)
# Each resource of these kinds is an experiment, except for a Trial that an experiment owns.
EXPERIMENT_KINDS = (
    *(_kind(version, name) for version in API_VERSIONS for name in (EXPERIMENT, TRIAL)),
    _kind(API_VERSIONS[0], LLM_VERSION),
    _kind(API_VERSION, BENCHMARK),
)


def kind_of(document: Mapping[str, Any]) -> Kind:
    kind = _kind(document["apiVersion"], document["kind"])
    if kind not in (*EXPERIMENT_KINDS, OPERATOR_KIND):
        raise InvalidInputError(f"apiVersion: in a cluster, {kind.name} is in {API_VERSIONS[0]}")
    return kind


def name_of(resource: Mapping[str, Any]) -> str:
    return "/".join(key_of(dict(resource)))


def is_live(resource: Mapping[str, Any]) -> bool:
    return "deletionTimestamp" not in resource["metadata"]


def identity_of(resource: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a resource that changes with its spec, and not with its status alone."""
    keys = ("namespace", "name", "uid", "generation", "deletionTimestamp", "ownerReferences")
    metadata = {key: value for key, value in resource["metadata"].items() if key in keys}
    return {"kind": resource["kind"], "metadata": metadata}
