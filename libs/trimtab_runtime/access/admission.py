"""Which pods may call the compatible APIs, whose clients can send no token.

A caller is known by its address. NetworkPolicies cannot do this: the compatible APIs share their
ports with those that any trainer needs, and many clusters enforce no policy.
"""

import asyncio
import time
from collections.abc import Collection, Container
from contextvars import ContextVar
from dataclasses import dataclass

from trimtab_core.errors import AccessDeniedError, UnauthenticatedError, UnavailableError
from trimtab_runtime.kubernetes import NAMESPACE, POD, Kubernetes, Mirror, Object, key_of
from trimtab_runtime.tasks import Work

LABEL = "trimtab/compatible-apis"

# The optimizer puts this on the pods of each trial.
_TRIAL_ANNOTATION = "trimtab/trial"
_RESULTS_API = "/api.storage.DB/"
# Health and reflection change nothing and tell nothing of any job.
_FOR_ANY_POD = "/grpc."
# A container can make its first call before its pod's status shows the address.
_NEW_POD_SECONDS = 10.0
_POLL_SECONDS = 0.1

# Set for a call that is let in only because it comes from this trial's pod.
_calling_trial: ContextVar[str] = ContextVar("calling_trial", default="")


@dataclass(frozen=True)
class Caller:
    """A running pod. `trial` is the trial of its own namespace that it belongs to, if any."""

    namespace: str
    trial: str
    addresses: frozenset[str]


def caller_of(pod: Object) -> Caller:
    namespace, _ = key_of(pod)
    trial = (pod["metadata"].get("annotations") or {}).get(_TRIAL_ANNOTATION, "")
    # A pod on the host's network shares its address with the node, and with other such pods.
    own = () if pod["spec"].get("hostNetwork") else pod.get("status", {}).get("podIPs", ())
    return Caller(
        namespace,
        trial if trial.startswith(f"{namespace}/") else "",
        frozenset(each["ip"] for each in own),
    )


def trial_admitted(callers: Collection[Caller], marked: Container[str], route: str) -> str:
    """The one trial that the call may be about, or "" for any. Raises if it is not let in.

    While an address passes from one pod to the next, it has several `callers`, and all must agree.
    """
    if callers and all(caller.namespace in marked for caller in callers):
        return ""
    trials = {caller.trial for caller in callers}
    if route.startswith(_RESULTS_API) and len(trials) == 1 and (trial := trials.pop()):
        return trial
    unmarked = [caller.namespace for caller in callers if caller.namespace not in marked]
    if not unmarked:
        raise UnauthenticatedError(
            "this call needs a token, since its address is no pod's own; send one, or take the "
            "pod off the host's network"
        )
    raise UnauthenticatedError(
        "this call needs a token; send one, or have an administrator run "
        f"`kubectl label namespace {unmarked[0]} {LABEL}=true`"
    )


def require_own_trial(name: str) -> None:
    """Raise if the caller was let in as the pod of a trial other than `name`."""
    if (own := _calling_trial.get()) not in ("", name):
        raise AccessDeniedError(f"trial_name: this pod may report only for its own trial, {own}")


class Admission:
    def __init__(self, kubernetes: Kubernetes) -> None:
        self._by_address: dict[str, dict[str, Caller]] = {}
        self._marked: set[str] = set()
        # A pod that has ended still shows its address, which another may have by then.
        alive = "status.phase!=Succeeded,status.phase!=Failed"
        self._mirrors = [
            Mirror(kubernetes, POD, self._on_pod, fields=alive, trim=_trim),
            Mirror(kubernetes, NAMESPACE, self._on_namespace, labels=f"{LABEL}=true"),
        ]

    @property
    def work(self) -> list[Work]:
        return [mirror.run for mirror in self._mirrors]

    async def admit(self, address: str, route: str) -> frozenset[str]:
        """The namespace of the calling pod, unless that is in doubt. Raises if it is not let in."""
        if route.startswith(_FOR_ANY_POD):
            return frozenset()
        give_up = time.monotonic() + _NEW_POD_SECONDS
        while time.monotonic() < give_up:
            if self._is_synced and len(self._by_address.get(address, ())) == 1:
                break
            await asyncio.sleep(_POLL_SECONDS)
        if not self._is_synced:
            raise UnavailableError("Kubernetes cannot say whose pod this is; try again")
        callers = self._by_address.get(address, {}).values()
        _calling_trial.set(trial_admitted(callers, self._marked, route))
        namespaces = frozenset(caller.namespace for caller in callers)
        return namespaces if len(namespaces) == 1 else frozenset()

    @property
    def _is_synced(self) -> bool:
        return all(mirror.synced.is_set() for mirror in self._mirrors)

    async def _on_pod(self, old: Object | None, new: Object | None) -> None:
        if old:
            for address in old["caller"].addresses:
                del self._by_address[address][old["metadata"]["uid"]]
                if not self._by_address[address]:
                    del self._by_address[address]
        if new:
            for address in new["caller"].addresses:
                self._by_address.setdefault(address, {})[new["metadata"]["uid"]] = new["caller"]

    async def _on_namespace(self, old: Object | None, new: Object | None) -> None:
        if new:
            self._marked.add(new["metadata"]["name"])
        elif old:
            self._marked.discard(old["metadata"]["name"])


def _trim(pod: Object) -> Object:
    metadata = {key: pod["metadata"][key] for key in ("namespace", "name", "uid")}
    return {"metadata": metadata, "caller": caller_of(pod)}
