"""How one Kubernetes object comes to own another."""

from collections.abc import Mapping
from typing import Any


def with_uid(document: Mapping[str, Any], uid: str) -> dict[str, Any]:
    return {**document, "metadata": {**document["metadata"], "uid": uid}}


def reference_to(owner: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "apiVersion": owner["apiVersion"],
        "kind": owner["kind"],
        "name": owner["metadata"]["name"],
        "uid": owner["metadata"]["uid"],
        "controller": True,
    }


def controller_of(owned: Mapping[str, Any]) -> dict[str, Any]:
    """The owner reference to the object's controller, or an empty mapping."""
    references = owned["metadata"].get("ownerReferences", ())
    return next((each for each in references if each.get("controller")), {})
