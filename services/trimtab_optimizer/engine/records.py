"""Stored experiments, and the lease that says which replica drives each.

Experiments and trials are stored as encoded messages beside the few fields that are queried, so
that no user's text is ever a key. Only a caller's directory is stored here: its environment
and the secrets of a spec are in the `SecretStore`.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from weakref import WeakValueDictionary

from trimtab_core.errors import InvalidInputError, NotFoundError, WrongStateError
from trimtab_core.names import closest_name
from trimtab_experiments.spec import spec_of
from trimtab_experiments.states import State, is_retained
from trimtab_optimizer.engine.runner import LeaseLostError
from trimtab_optimizer.secrets import missing
from trimtab_optimizer.secrets.marks import Secrets, marks_in
from trimtab_optimizer.secrets.stores import SecretStore
from trimtab_protos.trimtab.optimizer.v1 import Caller, Experiment, SearchExperimentsRequest
from trimtab_runtime.access import caller as current_caller
from trimtab_runtime.access.identity import in_namespace
from trimtab_runtime.events import Event
from trimtab_runtime.store import Document, Edit, Index, Migration, Store
from trimtab_runtime.store.listing import LISTING_INDEX, listed, search
from trimtab_runtime.telemetry import trace_headers

# The tags by which SearchExperiments can filter.
TAGS = ("experiment", "benchmark", "running", "troubled")

# Changes an experiment in place, and returns the events that the change owes.
Mutation = Callable[[Experiment], Sequence[Event] | None]

_FOR_READERS = {"terms": 0, "outbox": 0}
_NAMES_TO_SUGGEST_FROM = 1000
# Whether the status of an experiment's resource shows its latest revision, or the resource is gone.
_STALE, _CURRENT, _GONE = "stale", "current", "gone"


@dataclass(frozen=True)
class Lease:
    name: str
    uid: str
    kind: str
    # Counts the leases of the experiment. A write under an older one is refused.
    epoch: int
    # Whether the last holder went away in mid-work.
    recovered: bool
    # The trace of the call that created the experiment.
    trace: dict[str, str]
    caller: Caller = field(repr=False)
    at_caller: bool = False


@dataclass(frozen=True)
class ActiveExperiment:
    """An experiment that needs a driver, and the lease that it is under, if any."""

    name: str
    epoch: int
    holder: str | None
    until: datetime | None


class ExperimentRecords:
    """With `as_resources`, each new experiment that has a manifest is a resource in a cluster."""

    def __init__(
        self,
        store: Store,
        secret_store: SecretStore,
        migrations: Sequence[Migration],
        *,
        as_resources: bool = False,
    ) -> None:
        self.secret_store = secret_store
        self._as_resources = as_resources
        self._collection = store.collection(
            "experiments",
            indexes=[
                Index([("active", 1)], where={"active": True}),
                Index([("parameters", 1), ("created_at", -1)]),
                Index([("tracks", 1)]),
                Index([("resource", 1)], where={"resource": {"$exists": True}}),
                *(
                    Index([(key, 1), ("created_at", -1)], where={key: {"$exists": True}})
                    for key in ("speedup_of", "speedup_in")
                ),
                LISTING_INDEX,
            ],
            migrations=migrations,
            has_outbox=True,
        )
        self._changes: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()

    async def create(self, experiment: Experiment, caller: Caller) -> bool:
        """Store a new experiment. False if its name is taken."""
        spec = spec_of(experiment)
        # No search starts from a benchmark or a speedup, so none is found by its parameters.
        is_speedup, job = experiment.speedup is not None, experiment.job
        searched = [] if experiment.benchmark or is_speedup else spec.parameters
        experiment.revision = 1
        has_resource = self._as_resources and spec.manifest
        return await self._collection.insert(
            {
                "_id": experiment.name,
                "uid": experiment.uid,
                "revision": 1,
                "created_at": experiment.created_at,
                "parameters": [parameter.name for parameter in searched],
                **_fields(experiment),
                **({"resource": _STALE} if has_resource else {}),
                **({"speedup_of": job, "speedup_in": job.partition("/")[0]} if is_speedup else {}),
                **caller_fields(caller),
                "trace": dict(trace_headers()),
                "active": True,
                "epoch": 0,
                "holder": None,
                "until": None,
            }
        )

    async def find(self, name: str) -> Experiment | None:
        stored = await self._collection.find_one({"_id": name}, fields=_FOR_READERS)
        return _experiment(stored) if stored else None

    async def find_secrets(self, experiment: Experiment) -> Secrets | None:
        """The experiment's environment and secrets, or None if they are lost."""
        wanted = {"directory": 1, "has_environment": 1}
        stored = await self._collection.find_one({"_id": experiment.name}, fields=wanted) or {}
        marks = marks_in(spec_of(experiment))
        if not (marks or stored.get("has_environment")):
            return Secrets(Caller(stored.get("directory", b"")))
        secrets = await self.secret_store.get(experiment.uid)
        return secrets if secrets and secrets.by_mark.keys() >= set(marks) else None

    async def secrets_of(self, experiment: Experiment) -> Secrets:
        if secrets := await self.find_secrets(experiment):
            return secrets
        raise InvalidInputError(missing.cure(experiment))

    async def directory_of(self, experiment: Experiment) -> bytes:
        stored = await self._collection.find_one({"_id": experiment.name}, fields={"directory": 1})
        return bytes(stored["directory"]) if stored else b""

    async def get(self, name: str, noun: str = "experiment") -> Experiment:
        if experiment := await self.find(name):
            return experiment
        known = await self._collection.find(
            current_caller().query("_id"),
            fields={"_id": 1},
            sort=[("_id", 1)],
            limit=_NAMES_TO_SUGGEST_FROM,
        )
        close = closest_name(name, [stored["_id"] for stored in known])
        cure = f"did you mean {close}?" if close else f"`trimtab get {noun}s` lists them"
        raise NotFoundError(f"no such {noun}: {name}; {cure}")

    async def get_changed(self, name: str, known_revision: int, seconds: float = 0.2) -> Experiment:
        """Like `get`, but waits up to `seconds` for a revision other than the known one."""
        changed = self._changes.setdefault(name, asyncio.Event())
        experiment = await self.get(name)
        if experiment.revision != known_revision:
            return experiment
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await changed.wait()
        return await self.get(name)

    async def page(self, after: str, limit: int, within: Document) -> list[Experiment]:
        found = await self._collection.find(
            {"_id": {"$gt": after}, **within}, fields=_FOR_READERS, sort=[("_id", 1)], limit=limit
        )
        return [_experiment(stored) for stored in found]

    async def search(
        self, request: SearchExperimentsRequest, within: Document
    ) -> tuple[list[Experiment], str]:
        found, token = await search(
            self._collection,
            request.text,
            tags=request.only,
            within=within,
            since=request.since,
            page_size=request.page_size,
            page_token=request.page_token,
        )
        return [_experiment(stored) for stored in found], token

    async def latest_with(
        self, namespace: str, parameters: Sequence[str], limit: int
    ) -> list[Experiment]:
        """A namespace's latest experiments that have any of these parameters."""
        query = {"parameters": {"$in": list(parameters)}, "_id": in_namespace(namespace)}
        order = [("created_at", -1)]
        found = await self._collection.find(query, fields=_FOR_READERS, sort=order, limit=limit)
        return [_experiment(stored) for stored in found]

    async def speedups_of(self, job: str) -> list[Experiment]:
        """The latest first."""
        return await self._speedups({"speedup_of": job}, 0)

    async def speedups_in(self, namespace: str, limit: int) -> list[Experiment]:
        """The latest first."""
        return await self._speedups({"speedup_in": namespace}, limit)

    async def _speedups(self, query: Document, limit: int) -> list[Experiment]:
        order = [("created_at", -1)]
        found = await self._collection.find(query, fields=_FOR_READERS, sort=order, limit=limit)
        return [_experiment(stored) for stored in found]

    async def tracking(self, build_config: str) -> list[str]:
        """The names of the benchmarks that track KIND/NAMESPACE/NAME."""
        found = await self._collection.find({"tracks": build_config}, fields={"_id": 1})
        return [stored["_id"] for stored in found]

    async def with_resource(self, *, only_stale: bool = False) -> dict[str, str]:
        """The uids, by name, of the experiments that have a resource in the cluster."""
        query = {"resource": _STALE if only_stale else {"$in": [_STALE, _CURRENT]}}
        return {s["_id"]: s["uid"] for s in await self._collection.find(query, fields={"uid": 1})}

    async def find_with_resource(self, name: str) -> Experiment | None:
        query = {"_id": name, "resource": {"$in": [_STALE, _CURRENT]}}
        stored = await self._collection.find_one(query, fields=_FOR_READERS)
        return _experiment(stored) if stored else None

    async def mark_shown(self, experiment: Experiment) -> None:
        shown = {"_id": experiment.name, "uid": experiment.uid, "revision": experiment.revision}
        await self._collection.update(shown, {"$set": {"resource": _CURRENT}})

    async def change(
        self,
        name: str,
        mutate: Mutation,
        lease: Lease | None = None,
        *,
        idle: bool = False,
        caller: Caller | None = None,
    ) -> Experiment:
        """Apply `mutate`, which is called again if another write comes between.

        With `idle`, the lease's holder has nothing under way, and gives the lease up unless the
        experiment's state calls for more.
        """

        async def decide(stored: Document | None) -> Edit | None:
            if lease and not (stored and _is_held(stored, lease)):
                raise LeaseLostError
            if stored is None:
                raise NotFoundError(f"no such experiment: {name}; it has just been deleted")
            experiment = _experiment(stored)
            experiment.revision += 1
            events = mutate(experiment) or ()
            fields = _fields(experiment) | (caller_fields(caller) if caller else {})
            if "resource" in stored:
                fields["resource"] = _GONE if is_retained(experiment) else _STALE
            if is_retained(experiment) and experiment.state == State.RUNNING:
                raise WrongStateError(
                    f"{name} cannot go on, since its resource has been deleted; apply its "
                    "manifest again to start a new one"
                )
            if experiment.state in (State.RUNNING, State.STOPPING):
                fields["active"] = True
            elif idle:
                fields |= {"active": False, "holder": None, "until": None}
            return Edit(fields, events)

        saved = await self._collection.edit(name, decide)
        assert saved is not None
        if changed := self._changes.pop(name, None):
            changed.set()
        return _experiment(saved)

    async def delete(self, experiment: Experiment) -> None:
        await self.secret_store.delete(experiment.uid)
        await self._collection.delete({"_id": experiment.name, "uid": experiment.uid})

    async def rename(self, former: str, experiment: Experiment) -> None:
        """Store an experiment that has ended in place of the one called `former`."""
        old = {"_id": former, "uid": experiment.uid}
        if stored := await self._collection.find_one(old, fields={"outbox": 0}):
            await self._collection.insert({**stored, **_fields(experiment), "_id": experiment.name})
            await self._collection.delete(old)

    async def active(self) -> list[ActiveExperiment]:
        found = await self._collection.find(
            {"active": True}, fields={"epoch": 1, "holder": 1, "until": 1}
        )
        return [ActiveExperiment(s["_id"], s["epoch"], s["holder"], s["until"]) for s in found]

    async def claim(self, active: ActiveExperiment, holder: str, until: datetime) -> Lease | None:
        stored = await self._collection.modify(
            {"_id": active.name, "active": True, "epoch": active.epoch, "until": active.until},
            # The revision makes a `change` that is under way look at the lease again.
            {"$set": {"holder": holder, "until": until}, "$inc": {"epoch": 1, "revision": 1}},
        )
        if stored is None:
            return None
        experiment = _experiment(stored)
        secrets = await self.find_secrets(experiment)
        if secrets is None:
            await self.change(active.name, missing.pause)
        return Lease(
            active.name,
            stored["uid"],
            experiment.kind,
            stored["epoch"],
            active.holder is not None,
            stored["trace"],
            secrets.caller if secrets else Caller(stored["directory"]),
            experiment.at_caller,
        )

    async def extend(self, lease: Lease, until: datetime) -> None:
        held = {"_id": lease.name, "uid": lease.uid, "epoch": lease.epoch, "active": True}
        await self._collection.update(held, {"$set": {"until": until}})

    async def read_under(self, lease: Lease) -> Experiment:
        stored = await self._collection.find_one({"_id": lease.name}, fields=_FOR_READERS)
        if stored is None or not _is_held(stored, lease):
            raise LeaseLostError
        return _experiment(stored)


def caller_fields(caller: Caller) -> Document:
    return {"directory": caller.directory, "has_environment": bool(caller.environment)}


def _is_held(stored: Document, lease: Lease) -> bool:
    return (stored["uid"], stored["epoch"], stored["active"]) == (lease.uid, lease.epoch, True)


def _fields(experiment: Experiment) -> Document:
    benchmark = experiment.benchmark
    builds = benchmark.builds if benchmark else []
    tags = ["benchmark" if benchmark else "experiment"]
    if experiment.ended_at is None:
        tags.append("running")
    if experiment.state == State.FAILED or (builds and builds[-1].regressed):
        tags.append("troubled")
    listing = listed(experiment.name, experiment.ended_at or experiment.created_at, tags)
    tracks = benchmark.tracks if benchmark and not is_retained(experiment) else []
    return {"data": bytes(experiment), "tracks": tracks, **listing}


def _experiment(stored: Document) -> Experiment:
    experiment = Experiment.parse(stored["data"])
    experiment.revision = stored["revision"]
    return experiment
