"""ClusterD's `data-trace-JOB` ConfigMap: what it should hold, and what an edit to it asks for.

An annotation names the revision that the values came from. A value that differs from a switch
which has not changed since then is an edit. Taking the edit changes the switch, so it is taken
once, however many replicas see it.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

from trimtab_core.switches import switch_values
from trimtab_protos.trimtab.collector.v1 import KubernetesOwner
from trimtab_protos.trimtab.switch.v1 import SwitchState

PREFIX = "data-trace-"
LABEL_SELECTOR = "reset=true"
JOB_UID = "trimtab/job-uid"
_REVISION = "trimtab/revision"
_REFUSED = "trimtab/refused"
_KEY = "profilingSwitch"
_MAX_QUOTED_CHARACTERS = 500

Object = dict[str, Any]


def empty_for(owner: KubernetesOwner) -> Object:
    metadata = {"namespace": owner.namespace, "name": PREFIX + owner.name}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}


def annotations_of(config_map: Object) -> Mapping[str, str]:
    return config_map["metadata"].get("annotations") or {}


def edits_in(config_map: Object, state: SwitchState, *, was_just_written: bool) -> dict[str, bool]:
    """The switches that somebody has set by hand. Raises `InvalidInputError` for a bad value.

    In a ConfigMap that Trimtab never wrote, every value is an edit if it `was_just_written`.
    Otherwise its values are those that the job began with, and yield to any change made since.
    """
    annotations = annotations_of(config_map)
    if annotations.get(JOB_UID, state.job_uid) != state.job_uid:
        return {}
    revision = annotations.get(_REVISION, "")
    base = int(revision[:18]) if revision.isdecimal() else math.inf if was_just_written else 0
    values = switch_values(config_map.get("data", {}).get(_KEY, "{}").encode())
    return {
        switch.name: values[switch.name]
        for switch in state.switches
        if switch.revision <= base and values.get(switch.name, switch.on) != switch.on
    }


def brought_up_to(
    config_map: Object, state: SwitchState, owner: KubernetesOwner | None, problem: str = ""
) -> Object:
    """The ConfigMap with the values of `state`. It notes a `problem` until the next change."""
    metadata, annotations = dict(config_map["metadata"]), dict(annotations_of(config_map))
    if annotations.get(_REVISION) != str(state.revision):
        annotations.pop(_REFUSED, None)
    if problem:
        refused = config_map["data"][_KEY][:_MAX_QUOTED_CHARACTERS]
        annotations[_REFUSED] = f"{problem}. The value was put back; yours was: {refused}"
    metadata["annotations"] = annotations | {JOB_UID: state.job_uid, _REVISION: str(state.revision)}
    metadata["labels"] = {**metadata.get("labels", {}), "reset": "true"}
    if owner is not None:
        reference = {"apiVersion": owner.api_version, "kind": owner.kind, "name": owner.name}
        metadata["ownerReferences"] = [{**reference, "uid": owner.uid, "controller": True}]
    values = json.dumps({switch.name: "on" if switch.on else "off" for switch in state.switches})
    data = {**config_map.get("data", {}), _KEY: values}
    return {**config_map, "metadata": metadata, "data": data}
