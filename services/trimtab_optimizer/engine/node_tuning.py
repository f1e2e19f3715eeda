"""Gives the nodes that a benchmark's job runs on a profile of kernel settings."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from trimtab_core.errors import InvalidInputError
from trimtab_experiments.workload import NodeProfile


class NodeTuner:
    """Refuses every profile, since this machine is not ours to change. A cluster has a subclass."""

    def check(self, profile: NodeProfile) -> None:
        """Raise `InvalidInputError` if this profile could never be applied here."""
        raise InvalidInputError(
            f"spec.iterationSpec.nodeSelection: the profile {profile.name[:60]!r} would change "
            "this machine's kernel settings, which only the Kubernetes runner does; remove "
            "nodeSelection, or list only `default`"
        )

    @asynccontextmanager
    async def applied(self, profile: NodeProfile) -> AsyncIterator[None]:
        """Enter once the selected nodes have the profile, and restore them however the block ends.

        Raises `TrialFailedError` if it does not take effect, so that no job runs without it. Two
        benchmarks may ask at once, and then one must wait if they share a node. If the job may
        outlive the service, so must its profile: the runner restores the nodes on release.
        """
        self.check(profile)
        yield
