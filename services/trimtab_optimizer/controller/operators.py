"""Keeps BenchmarkOperator resources stored and installed. Only the leader runs it."""

from contextlib import suppress

from trimtab_core.errors import AccessDeniedError, InvalidInputError, NotFoundError, TrimtabError
from trimtab_optimizer.benchmarks.operator_records import OperatorRecords
from trimtab_optimizer.controller.installs import Installer
from trimtab_optimizer.controller.status import condition
from trimtab_optimizer.controller.work_queue import WorkQueue
from trimtab_optimizer.submissions.kinds import OPERATOR_KIND, identity_of, is_live, name_of
from trimtab_optimizer.submissions.resources import bundle_of
from trimtab_runtime.kubernetes import Kubernetes, Mirror, Object

_AT_ONCE = 4


class OperatorController:
    def __init__(
        self, kubernetes: Kubernetes, records: OperatorRecords, installer: Installer
    ) -> None:
        self._kubernetes = kubernetes
        self._records = records
        self._installer = installer
        self._queue = WorkQueue("BenchmarkOperator", self._reconcile, _AT_ONCE)
        self._mirror = Mirror(kubernetes, OPERATOR_KIND, self._on_change, trim=identity_of)
        self.work = [self._queue.run, self._mirror.run, self._review_stored]

    async def _on_change(self, old: Object | None, new: Object | None) -> None:
        self._queue.add(name_of(new or old or {}))

    async def _review_stored(self) -> None:
        """A stored operator's resource may have gone while no replica led."""
        for name in {*await self._records.names(), *await self._installer.names()}:
            self._queue.add(name)

    async def _reconcile(self, name: str) -> None:
        resource = await self._kubernetes.get(OPERATOR_KIND, *name.split("/"))
        if resource is None or not is_live(resource):
            await self._records.delete(name)
            await self._installer.uninstall(name)
            return
        try:
            operator = bundle_of(resource).operators[name]
        except InvalidInputError as error:
            await self._records.delete(name)
            await self._show(resource, "Failed", "Refused", str(error))
            return
        await self._records.put(operator)
        try:
            has_installed = await self._installer.install(operator)
        except TrimtabError as error:
            reason = "NotAllowed" if isinstance(error, AccessDeniedError) else "InstallFailed"
            await self._show(resource, "NotInstalled", reason, str(error))
            raise
        if has_installed:
            await self._show(resource, "Ready", "Installed", "The operator is installed")
        else:
            await self._show(resource, "Ready", "NothingToInstall", "There is nothing to install")

    async def _show(self, resource: Object, kind: str, reason: str, message: str) -> None:
        shown = resource.get("status", {})
        status = {
            "conditions": [condition(kind, reason, message, shown)],
            "observedGeneration": resource["metadata"]["generation"],
        }
        if status != shown:
            namespace, name = name_of(resource).split("/")
            with suppress(NotFoundError):
                change = {"status": status}
                await self._kubernetes.patch(OPERATOR_KIND, namespace, name, change, "status")
