"""Keeps resources and stored experiments in step. Only the leader runs it.

A resource's spec is the input, MongoDB is the record, and the status is a view of the record. An
experiment has its resource's uid. There are no finalizers: the cluster collects the objects, and
an experiment whose resource has gone is stopped whenever that is noticed, and its results are kept.
"""

import asyncio
import json
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from trimtab_core import errors
from trimtab_experiments import states
from trimtab_experiments.spec import spec_of
from trimtab_manifests.morphling.manifest import EXPERIMENT, LLM_VERSION, TRIAL
from trimtab_manifests.reading.owners import controller_of
from trimtab_optimizer.controller import status as statuses
from trimtab_optimizer.controller.work_queue import WorkQueue
from trimtab_optimizer.engine import retention
from trimtab_optimizer.submissions import kinds
from trimtab_optimizer.submissions.applying import Submissions
from trimtab_optimizer.submissions.resources import SUBMITTED, bundle_of
from trimtab_protos.trimtab.optimizer.v1 import ApplyRequest, Experiment, Trial
from trimtab_runtime.kubernetes import Kubernetes, Mirror, Object

_POLL_SECONDS = 0.5
_AT_ONCE = 16
# How long the replica that made a resource for a client has to start it.
_SUBMISSION_SECONDS = 60
_FIRST_RETRY_SECONDS = 5.0
_LONGEST_RETRY_SECONDS = 300.0
# Summing up a large experiment takes a while, so it gets only this share of the time.
_SHARE_OF_TIME = 0.2


@dataclass(frozen=True)
class _Refusal:
    generation: int
    message: str
    # A refused resource is tried again, since what it lacks, such as its operator, may come later.
    retry_seconds: float
    retry_at: float


class ExperimentController:
    def __init__(self, kubernetes: Kubernetes, submissions: Submissions) -> None:
        self._kubernetes = kubernetes
        self._context = context = submissions.lifecycle.context
        self._records = context.experiments
        self._trials = context.trials
        self._submissions = submissions
        self._queue = WorkQueue("experiment", self._reconcile, _AT_ONCE)
        self._mirrors = [
            Mirror(kubernetes, kind, self._on_change, trim=kinds.identity_of)
            for kind in kinds.EXPERIMENT_KINDS
        ]
        self.work = [self._queue.run, self._poll_store, *(each.run for each in self._mirrors)]
        # By the resource's uid.
        self._refusals: dict[str, _Refusal] = {}
        self._trials_shown: dict[str, int] = {}
        self._resting_until: dict[str, float] = {}

    async def _on_change(self, old: Object | None, new: Object | None) -> None:
        resource = new or old or {}
        if new is None:
            self._refusals.pop(resource["metadata"]["uid"], None)
            self._trials_shown.pop(resource["metadata"]["uid"], None)
        if not (owner := _experiment_that_owns(resource)):
            self._queue.add(kinds.name_of(resource))
        elif old is None:
            name = f"{resource['metadata']['namespace']}/{owner}"
            self._queue.add(name, max(0, self._resting_until.get(name, 0) - time.monotonic()))

    async def _poll_store(self) -> None:
        """Experiments change on any replica, and may have lost their resource while none led."""
        for mirror in self._mirrors:
            await mirror.synced.wait()
        known = {each["metadata"]["uid"] for m in self._mirrors for each in m.objects.values()}
        for name, uid in (await self._records.with_resource()).items():
            if uid not in known:
                self._queue.add(name)
        while True:
            now = time.monotonic()
            self._resting_until = {n: end for n, end in self._resting_until.items() if end > now}
            for name in await self._records.with_resource(only_stale=True):
                if name not in self._resting_until:
                    self._queue.add(name)
            await asyncio.sleep(_POLL_SECONDS)

    async def _reconcile(self, name: str) -> None:
        key = namespace, short_name = tuple(name.split("/"))
        candidates = {mirror.kind for mirror in self._mirrors if key in mirror.objects}
        stored = await self._records.find_with_resource(name)
        if stored:
            candidates.add(kinds.kind_of(json.loads(spec_of(stored).manifest)))
        # Read afresh, since stopping for good must never rest on a copy that lags.
        found = [await self._kubernetes.get(kind, namespace, short_name) for kind in candidates]
        resources = [r for r in found if r and kinds.is_live(r) and not _experiment_that_owns(r)]
        if stored and all(each["metadata"]["uid"] != stored.uid for each in resources):
            await retention.retain(self._context, stored)
        for resource in sorted(resources, key=lambda each: each["metadata"]["creationTimestamp"]):
            try:
                await self._attend_to(resource)
            except errors.WrongStateError:
                # It has changed since it was read.
                self._queue.add(name, _POLL_SECONDS)

    async def _attend_to(self, resource: Object) -> None:
        name, metadata, shown = (
            kinds.name_of(resource),
            resource["metadata"],
            resource.get("status", {}),
        )
        experiment = await self._records.find(name)
        is_known = experiment is not None and experiment.uid == metadata["uid"]
        observed = shown.get("observedGeneration", 0)
        if (
            not is_known
            and observed in (0, metadata["generation"])
            and statuses.has_finished(shown)
        ):
            # It ran under another controller or store, and its results are all in its status.
            return
        if not is_known and (seconds := _seconds_left_to_submit(resource)) > 0:
            self._queue.add(name, seconds)
            return
        refusal = ""
        if not is_known or observed != metadata["generation"]:
            refusal = await self._take_in(resource, experiment)
            experiment = await self._records.find(name)
        if experiment is None or experiment.uid != metadata["uid"]:
            failed = statuses.condition("Failed", "Refused", refusal, shown)
            await self._show(resource, {"conditions": [failed]})
            return
        started, trials = time.monotonic(), await self._trials.of(experiment.uid)
        status = await asyncio.to_thread(statuses.status_of, experiment, trials)
        self._resting_until[name] = started + (time.monotonic() - started) / _SHARE_OF_TIME
        status["observedGeneration"] = observed if refusal else metadata["generation"]
        if refusal:
            # This goes first, because the last condition is shown as the state.
            edit = statuses.condition("EditRefused", "Refused", refusal, shown)
            status["conditions"] = [edit, *status.get("conditions", ())]
        await self._show_trials(resource, experiment, trials)
        await self._show(resource, status)
        await self._records.mark_shown(experiment)

    async def _take_in(self, resource: Object, existing: Experiment | None) -> str:
        """Start or edit the experiment. Returns why the resource is refused, if it is."""
        uid, generation = resource["metadata"]["uid"], resource["metadata"]["generation"]
        refusal = self._refusals.get(uid)
        if refusal and refusal.generation != generation:
            refusal = None
        if refusal is None or refusal.retry_at <= time.monotonic():
            try:
                await self._apply(resource, existing)
            except errors.UnavailableError:
                raise
            except errors.TrimtabError as error:
                wait = 2 * refusal.retry_seconds if refusal else _FIRST_RETRY_SECONDS
                wait = min(wait, _LONGEST_RETRY_SECONDS)
                refusal = _Refusal(generation, str(error), wait, time.monotonic() + wait)
            else:
                self._refusals.pop(uid, None)
                return ""
        self._refusals[uid] = refusal
        self._queue.add(kinds.name_of(resource), refusal.retry_at - time.monotonic())
        return refusal.message

    async def _apply(self, resource: Object, existing: Experiment | None) -> None:
        uid = resource["metadata"]["uid"]
        if existing and states.is_retained(existing):
            # Taking the resource in renames the retained experiment.
            existing = None
        if existing and existing.uid != uid:
            raise errors.AlreadyExistsError(
                f"metadata.name: the {existing.kind} {existing.name} has that name; choose another"
            )
        bundle, request = await asyncio.to_thread(bundle_of, resource), ApplyRequest()
        for benchmark in bundle.benchmarks:
            # An operator that came in the same file may not be stored yet.
            if operator := await self._kubernetes.get(
                kinds.OPERATOR_KIND, *benchmark.operator.split("/")
            ):
                bundle.operators = bundle_of(operator).operators
        if existing:
            # An edit keeps the options that only a client can have given.
            request = ApplyRequest(job=existing.job, oversubscribe=spec_of(existing).oversubscribe)
            bundle.search_space = existing.benchmark.search_space if existing.benchmark else {}
        await self._submissions.take_in(bundle, request, uid)

    async def _show_trials(
        self, resource: Object, experiment: Experiment, trials: list[Trial]
    ) -> None:
        if experiment.kind not in (EXPERIMENT, LLM_VERSION):
            return
        kind = kinds.kind_of({**resource, "kind": TRIAL})
        mirror = next(each for each in self._mirrors if each.kind == kind)
        for trial in trials:
            namespace, name = trial.name.split("/")
            known = mirror.objects.get((namespace, name))
            if not known or controller_of(known).get("uid") != experiment.uid:
                continue
            uid, version = known["metadata"]["uid"], hash(repr((trial.conditions, trial.metrics)))
            if self._trials_shown.get(uid) != version:
                if found := await self._kubernetes.get(kind, namespace, name):
                    await self._show(found, statuses.trial_status(experiment, trial))
                self._trials_shown[uid] = version

    async def _show(self, resource: Object, status: Object) -> None:
        if resource.get("status") != status:
            with suppress(errors.NotFoundError):
                body = {**resource, "status": status}
                await self._kubernetes.replace(kinds.kind_of(resource), body, "status")


def _experiment_that_owns(resource: Object) -> str:
    owner = controller_of(resource)
    is_owned = resource["kind"] == TRIAL and owner.get("kind") in (EXPERIMENT, LLM_VERSION)
    return owner["name"] if is_owned else ""


def _seconds_left_to_submit(resource: Object) -> float:
    metadata = resource["metadata"]
    if SUBMITTED not in metadata.get("annotations", {}):
        return 0
    age = datetime.now(UTC) - datetime.fromisoformat(metadata["creationTimestamp"])
    return _SUBMISSION_SECONDS - age.total_seconds()
