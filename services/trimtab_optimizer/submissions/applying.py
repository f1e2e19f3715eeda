"""Applying manifests and deleting what came of them, whoever asks: a client, or the cluster."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from trimtab_core.errors import NotFoundError
from trimtab_core.names import full_name
from trimtab_experiments.states import new_experiment
from trimtab_manifests.bundle import Bundle
from trimtab_optimizer.benchmarks.lifecycle import BenchmarkLifecycle
from trimtab_optimizer.benchmarks.operator_records import OperatorRecords
from trimtab_optimizer.engine.records import ExperimentRecords
from trimtab_optimizer.private.keeping import Keeping
from trimtab_optimizer.private.parts import masked_operator, refuse_marks
from trimtab_optimizer.runners.machine.launches import split_command
from trimtab_optimizer.submissions.taken_names import refuse_taken
from trimtab_optimizer.tuning.lifecycle import Lifecycle
from trimtab_protos.trimtab.optimizer import v1 as api


class Resources(Protocol):
    """Where a client's manifests must also be, so that kubectl shows them and they own pods."""

    async def create(self, experiments: Sequence[api.Experiment]) -> None:
        """All or none. Each experiment takes the uid of its resource."""

    async def update(self, experiment: api.Experiment) -> None: ...

    async def delete(self, experiment: api.Experiment) -> None: ...

    async def put_operator(self, operator: api.Operator) -> None: ...

    async def delete_operator(self, name: str) -> None: ...


class Submissions:
    def __init__(
        self,
        records: ExperimentRecords,
        lifecycle: Lifecycle,
        benchmarks: BenchmarkLifecycle,
        operators: OperatorRecords,
        resources: Resources | None,
    ) -> None:
        self._records = records
        self._keeping = Keeping(records)
        self._lifecycle = lifecycle
        self._benchmarks = benchmarks
        self._operators = operators
        self._resources = resources

    async def apply(self, request: api.ApplyRequest) -> api.ApplyReply:
        for image, command in request.images.items():
            split_command(command, f"image {image[:200]}")
        request.job = request.job and full_name(request.job)
        bundle = await asyncio.to_thread(Bundle.read, request.file)
        if request.create_only:
            await refuse_taken(bundle, self._records, self._operators)
        if self._resources:
            # No pod gets the caller's environment, so its secrets need not be stored.
            request.caller = None
        admitted = await self._admit(bundle, request)
        new = [each for each in admitted if not await self._records.find(each.name)]
        if self._resources:
            for operator in bundle.operators.values():
                await self._resources.put_operator(operator)
            await self._resources.create(new)
        for operator in bundle.operators.values():
            await self._operators.put(operator)
        applied = await self._start(admitted, request)
        if self._resources:
            for experiment in applied:
                if all(experiment.name != each.name for each in new):
                    private = await self._records.private_of(experiment)
                    await self._resources.update(private.revealed(experiment))
        return api.ApplyReply(applied, list(map(masked_operator, bundle.operators.values())))

    async def take_in(self, bundle: Bundle, request: api.ApplyRequest, uid: str) -> None:
        """Apply the one experiment or benchmark of a resource that has this uid."""
        (experiment,) = await self._admit(bundle, request)
        experiment.uid = uid
        await self._start([experiment], request)

    async def delete(self, name: str, uid: str = "") -> api.Experiment:
        """With `uid`, a later experiment of that name is not found."""
        stopped = await self._lifecycle.stop(name, uid)
        if self._resources:
            await self._resources.delete(stopped)
        # The deletion of its resource may have had the same effect already.
        with suppress(NotFoundError):
            if stopped.benchmark:
                await self._benchmarks.forget(stopped)
        await self._lifecycle.forget(stopped)
        return stopped

    async def delete_operator(self, name: str) -> api.Operator:
        operator = await self._operators.get(name)
        if self._resources:
            await self._resources.delete_operator(name)
        await self._operators.delete(name)
        return operator

    async def _admit(self, bundle: Bundle, request: api.ApplyRequest) -> list[api.Experiment]:
        names = [each.name for each in bundle.experiments]
        for name in names + [each.name for each in bundle.benchmarks]:
            await self._lifecycle.make_room(name)
        experiments = []
        for manifest in bundle.experiments:
            spec = replace(
                manifest.spec, oversubscribe=request.oversubscribe, images=request.images
            )
            experiments.append(new_experiment(manifest.name, manifest.kind, request.job, spec))
            experiments[-1].notes = manifest.notes
        benchmarks = await self._benchmarks.admit(bundle, request)
        for each in (*experiments, *benchmarks):
            refuse_marks(each)
        await self._lifecycle.admit(experiments, request.caller or api.Caller())
        return experiments + benchmarks

    async def _start(
        self, admitted: Sequence[api.Experiment], request: api.ApplyRequest
    ) -> list[api.Experiment]:
        caller = request.caller or api.Caller()
        return [
            await self._keeping.submit(each, caller, lambda it: self._benchmarks.apply(it, request))
            if each.benchmark
            else await self._lifecycle.apply(each, caller)
            for each in admitted
        ]
