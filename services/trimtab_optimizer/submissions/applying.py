"""Applies a file of searches, benchmarks and operators, and deletes what it created."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trimtab_core.names import full_name
from trimtab_experiments.states import new_experiment
from trimtab_experiments.workload import split_command
from trimtab_manifests.bundle import Bundle
from trimtab_optimizer.benchmarks.lifecycle import BenchmarkLifecycle, name_taken
from trimtab_optimizer.benchmarks.operator_records import OperatorRecords
from trimtab_optimizer.engine import retention
from trimtab_optimizer.engine.lifecycle import Lifecycle
from trimtab_optimizer.secrets.marks import masked_operator, refuse_marks
from trimtab_optimizer.submissions.resources import ClusterResources
from trimtab_optimizer.tuning.lifecycle import SearchLifecycle
from trimtab_protos.trimtab.optimizer import v1 as api


@dataclass(frozen=True)
class Submissions:
    lifecycle: Lifecycle
    searches: SearchLifecycle
    benchmarks: BenchmarkLifecycle
    operators: OperatorRecords
    resources: ClusterResources | None

    @property
    def has_pods(self) -> bool:
        """Whether trials are pods, each in its experiment's namespace."""
        return self.resources is not None

    async def apply(self, bundle: Bundle, request: api.ApplyRequest) -> api.ApplyReply:
        for image, command in request.images.items():
            split_command(command, f"image {image[:200]}")
        request.job = request.job and full_name(request.job)
        if request.create_only:
            await self._refuse_taken_names(bundle)
        if self.resources:
            # No pod gets the caller's environment, so its secrets need not be stored.
            request.caller = None
        admitted = await self._admit(bundle, request)
        new = [each for each in admitted if not await self.lifecycle.records.find(each.name)]
        if self.resources:
            for operator in bundle.operators.values():
                await self.resources.put_operator(operator)
            await self.resources.create(new)
        for operator in bundle.operators.values():
            await self.operators.put(operator)
        applied = await self._start(admitted, request)
        if self.resources:
            for experiment in applied:
                if all(experiment.name != each.name for each in new):
                    secrets = await self.lifecycle.records.secrets_of(experiment)
                    await self.resources.update(secrets.revealed(experiment))
        return api.ApplyReply(applied, list(map(masked_operator, bundle.operators.values())))

    async def take_in(self, bundle: Bundle, request: api.ApplyRequest, uid: str) -> None:
        """Apply the one experiment or benchmark of a resource that has this uid."""
        (experiment,) = await self._admit(bundle, request)
        experiment.uid = uid
        await self._start([experiment], request)

    async def delete(self, name: str) -> api.Experiment:
        stopped = await self.lifecycle.stop(name)
        if self.resources:
            await self.resources.delete(stopped)
        if stopped.benchmark:
            await self.benchmarks.delete_logs(stopped)
        await self.lifecycle.forget(stopped)
        return stopped

    async def delete_operator(self, name: str) -> api.Operator:
        operator = await self.operators.get(name)
        if self.resources:
            await self.resources.delete_operator(name)
        await self.operators.delete(name)
        return operator

    async def _refuse_taken_names(self, bundle: Bundle) -> None:
        """With `create_only`, a file may add things and may change none."""
        for name in bundle.names:
            if await self.lifecycle.records.find(name):
                raise name_taken(name)
        # A benchmark's file often repeats the operator that others use too, which changes nothing.
        for wanted in map(masked_operator, bundle.operators.values()):
            stored = await self.operators.find(wanted.name)
            if stored and json.loads(stored.manifest) != json.loads(wanted.manifest):
                raise name_taken(wanted.name)

    async def _admit(self, bundle: Bundle, request: api.ApplyRequest) -> list[api.Experiment]:
        for name in bundle.names:
            await retention.make_room(self.lifecycle.context, name)
        experiments = []
        for manifest in bundle.experiments:
            spec = replace(
                manifest.spec, oversubscribe=request.oversubscribe, images=request.images
            )
            experiments.append(new_experiment(manifest.name, manifest.kind, request.job, spec))
            experiments[-1].notes = manifest.notes
        benchmarks = await self.benchmarks.admit(bundle, request)
        for each in (*experiments, *benchmarks):
            refuse_marks(each)
        await self.searches.admit(experiments, request.caller or api.Caller())
        return experiments + benchmarks

    async def _start(
        self, admitted: Sequence[api.Experiment], request: api.ApplyRequest
    ) -> list[api.Experiment]:
        caller = request.caller or api.Caller()
        return [
            await self.benchmarks.apply(each, request)
            if each.benchmark
            else await self.searches.apply(each, caller)
            for each in admitted
        ]
