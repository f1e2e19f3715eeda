"""Applies Tuned profiles by labelling nodes, for OpenShift's Node Tuning Operator.

A node says which benchmark holds it and what its label was before, in the same write that changes
the label. So two benchmarks take turns, and a node can be restored after any crash.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from trimtab_core import errors
from trimtab_experiments.states import Reason
from trimtab_experiments.workload import NodeProfile
from trimtab_manifests.cpe.matrix import PROFILE
from trimtab_manifests.cpe.profiles import AUTO_TUNED, TUNED_NAMESPACE
from trimtab_optimizer.engine.context import patiently
from trimtab_optimizer.engine.runner import NodeTuner, TrialFailedError
from trimtab_optimizer.runners.kubernetes.pod_status import condition_of
from trimtab_optimizer.runners.kubernetes.settings import ClusterSettings
from trimtab_runtime.kubernetes import NODE, Kind, Kubernetes, Object
from trimtab_runtime.store import Store

_TUNED = Kind("tuned.openshift.io/v1", "Tuned", "tuneds")
# One for each node, of the node's name, with what the operator has applied there.
_NODE_STATE = Kind("tuned.openshift.io/v1", "Profile", "profiles")
_HOLDER = "trimtab/tuned-by"
_FORMER = "trimtab/former-profile"
_POLL_SECONDS = 1.0


class ClusterTuner(NodeTuner):
    """A profile stays for as long as its job does, until the `Inventory` calls `restore`."""

    def __init__(self, store: Store, kubernetes: Kubernetes, settings: ClusterSettings) -> None:
        # The experiments that may have changed a node. The others need no right to read nodes.
        self._holders = store.collection("tunings")
        self._kubernetes = kubernetes
        self._settings = settings

    def check(self, profile: NodeProfile) -> None:
        if profile.namespace not in self._settings.trusted_namespaces:
            raise errors.InvalidInputError(
                f"spec.iterationSpec.nodeSelection: the profile {profile.name[:60]!r} would change "
                f"nodes that others use; an administrator can add {profile.namespace} to "
                "TRIMTAB_TRUSTED_NAMESPACES"
            )

    @asynccontextmanager
    async def applied(self, profile: NodeProfile) -> AsyncIterator[None]:
        self.check(profile)
        try:
            await patiently(self._apply, profile)
        except errors.TrimtabError as error:
            raise TrialFailedError(Reason.PROFILE_NOT_APPLIED, str(error)) from error
        yield

    async def restore(self, experiment_uid: str) -> None:
        if not await self._holders.find_one({"_id": experiment_uid}):
            return
        for node in await self._kubernetes.find(NODE, labels=f"{_HOLDER}={experiment_uid}"):
            former = json.loads(node["metadata"].get("annotations", {}).get(_FORMER, "null"))
            marks = {"labels": {PROFILE: former, _HOLDER: None}, "annotations": {_FORMER: None}}
            with suppress(errors.NotFoundError):
                await self._kubernetes.patch(NODE, "", _name(node), {"metadata": marks})
        tuned = await self._kubernetes.get(_TUNED, TUNED_NAMESPACE, AUTO_TUNED)
        if tuned and _holder(tuned) == experiment_uid:
            uid = tuned["metadata"]["uid"]
            await self._kubernetes.delete(_TUNED, TUNED_NAMESPACE, AUTO_TUNED, uid=uid)
        await self._holders.delete({"_id": experiment_uid})

    async def _apply(self, profile: NodeProfile) -> None:
        await self._kubernetes.kind(_NODE_STATE.api_version, _NODE_STATE.name)
        selected = await self._kubernetes.find(NODE, labels=selector_text(profile.selector))
        if not (nodes := sorted(map(_name, selected))):
            raise errors.NotFoundError("nodeSelection.selector matches no node")
        await self._holders.insert({"_id": profile.experiment_uid})
        # Always in this order, so that no two benchmarks wait for each other.
        if profile.tuned:
            await _in_turn(partial(self._take_tuned, profile, dict(profile.tuned), nodes))
        for node in nodes:
            await _in_turn(partial(self._take_node, profile, node))

        async def problem() -> str:
            problems = (_problem(await self._state(n), n, profile.name) for n in nodes)
            return next(filter(None, [each async for each in problems]), "")

        await self._until_none(problem)

    async def _take_tuned(self, profile: NodeProfile, tuned: Object, nodes: list[str]) -> bool:
        """Whether the experiment now holds the Tuned object, of which a cluster has only one."""
        if found := await self._kubernetes.get(_TUNED, TUNED_NAMESPACE, AUTO_TUNED):
            if not _holder(found):
                raise errors.AlreadyExistsError(
                    f"the Tuned {TUNED_NAMESPACE}/{AUTO_TUNED} is not ours; delete it"
                )
            return _holder(found) == profile.experiment_uid

        async def problem() -> str:
            stale = [n for n in nodes if _profile_in(await self._state(n)) == AUTO_TUNED]
            return f"node {stale[0]} keeps the last round's profile" if stale else ""

        # All rounds' profiles share a name, so only its absence shows that the last round is over.
        await self._until_none(problem)
        metadata = {**tuned["metadata"], "labels": {_HOLDER: profile.experiment_uid}}
        with suppress(errors.AlreadyExistsError):
            return bool(await self._kubernetes.create(_TUNED, {**tuned, "metadata": metadata}))
        return False

    async def _take_node(self, profile: NodeProfile, name: str) -> bool:
        if (node := await self._kubernetes.get(NODE, "", name)) is None:
            raise errors.NotFoundError(f"node {name} has gone")
        if _holder(node):
            return _holder(node) == profile.experiment_uid
        marks = {
            "resourceVersion": node["metadata"]["resourceVersion"],
            "labels": {PROFILE: profile.name, _HOLDER: profile.experiment_uid},
            "annotations": {_FORMER: json.dumps(node["metadata"].get("labels", {}).get(PROFILE))},
        }
        with suppress(errors.WrongStateError):
            return bool(await self._kubernetes.patch(NODE, "", name, {"metadata": marks}))
        return False

    async def _state(self, node: str) -> Object:
        return await self._kubernetes.get(_NODE_STATE, TUNED_NAMESPACE, node) or {}

    async def _until_none(self, find_problem: Callable[[], Awaitable[str]]) -> None:
        give_up = time.monotonic() + self._settings.pending_seconds
        while problem := await find_problem():
            if time.monotonic() > give_up:
                raise errors.WrongStateError(problem)
            await asyncio.sleep(_POLL_SECONDS)


def selector_text(selector: Mapping[str, Any]) -> str:
    forms = {"in": "{} in ({})", "notin": "{} notin ({})", "exists": "{}", "doesnotexist": "!{}"}
    terms = [f"{key}={value}" for key, value in selector.get("matchLabels", {}).items()]
    terms += [
        forms[each["operator"].strip().lower()].format(
            each["key"], ",".join(each.get("values", ()))
        )
        for each in selector.get("matchExpressions", ())
    ]
    return ",".join(terms)


async def _in_turn(take: Callable[[], Awaitable[bool]]) -> None:
    while True:
        if await take():
            return
        await asyncio.sleep(_POLL_SECONDS)


def _problem(state: Object, node: str, name: str) -> str:
    if _profile_in(state) != name or condition_of(state, "Applied").get("status") != "True":
        return f"node {node} has not taken the profile {name}; does a Tuned recommend it?"
    if (degraded := condition_of(state, "Degraded")).get("status") == "True":
        return f"node {node} took only part of {name}: {degraded.get('message', '')[:300]}"
    return ""


def _profile_in(state: Object) -> str:
    return str(state.get("status", {}).get("tunedProfile", ""))


def _holder(found: Object) -> str:
    return str(found["metadata"].get("labels", {}).get(_HOLDER, ""))


def _name(node: Object) -> str:
    return str(node["metadata"]["name"])
