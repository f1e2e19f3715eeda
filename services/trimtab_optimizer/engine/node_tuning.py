"""Applying a profile to the machines that a job runs on."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Protocol

from trimtab_core.errors import InvalidInputError
from trimtab_experiments.workload import NodeProfile, Workload
from trimtab_optimizer.engine.runner import Observer, Runner, Usage


class NodeTuner(Protocol):
    def check(self, profile: NodeProfile) -> None:
        """Raise `InvalidInputError` if this profile could never be applied here."""

    def applied(self, profile: NodeProfile) -> AbstractAsyncContextManager[None]:
        """Enter once the selected nodes have the profile, and restore them however the block ends.

        Raises `TrialFailedError` if it does not take effect, so that no job runs without it. Two
        benchmarks may ask at once, and then one must wait if they share a node. If the job may
        outlive the service, so must its profile: then the runner's `Custodian` restores them.
        """


class NoTuning:
    """For the local and Docker runners, whose machine is not ours to change."""

    def check(self, profile: NodeProfile) -> None:
        raise InvalidInputError(
            f"spec.iterationSpec.nodeSelection: the profile {profile.name[:60]!r} would change "
            "this machine's kernel settings, which only the Kubernetes runner does; remove "
            "nodeSelection, or list only `default`"
        )

    @asynccontextmanager
    async def applied(self, profile: NodeProfile) -> AsyncIterator[None]:
        self.check(profile)
        yield


class TunedRunner:
    """A runner that first applies the profile of any workload that has one."""

    def __init__(self, runner: Runner, tuner: NodeTuner) -> None:
        self._runner = runner
        self._tuner = tuner

    def check(self, workload: Workload) -> None:
        if workload.profile:
            self._tuner.check(workload.profile)
        self._runner.check(workload)

    async def run(self, workload: Workload, observer: Observer) -> Usage:
        async with self._tuner.applied(workload.profile) if workload.profile else nullcontext():
            return await self._runner.run(workload, observer)

    async def forget(self, experiment_uid: str) -> None:
        await self._runner.forget(experiment_uid)
