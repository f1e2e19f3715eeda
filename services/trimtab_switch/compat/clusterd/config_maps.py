"""Keeps a cluster job's `data-trace-JOB` ConfigMap and its switches the same.

Any replica writes a change to the ConfigMap, conditionally. The leader watches for edits. A
ConfigMap is made only for a change or a new run, so one deleted with its job stays gone.
"""

import logging
from contextlib import suppress

from trimtab_core import errors
from trimtab_core.rpc.link import Link
from trimtab_protos.trimtab.collector import v1 as collector
from trimtab_protos.trimtab.switch.v1 import SwitchState
from trimtab_runtime.events import Event
from trimtab_runtime.kubernetes import CONFIG_MAP, Kubernetes, Mirror, Object, key_of
from trimtab_switch.compat.clusterd import config_map_format as form
from trimtab_switch.decisions.changes import Change, plain_switches
from trimtab_switch.switches.store import SwitchStore

log = logging.getLogger(__name__)

_AUTHOR = "an edit of the ConfigMap"


class ConfigMaps:
    def __init__(self, kubernetes: Kubernetes, switches: SwitchStore, link: Link) -> None:
        self._kubernetes = kubernetes
        self._switches = switches
        self._link = link

    async def watch_for_edits(self) -> None:
        await Mirror(self._kubernetes, CONFIG_MAP, self._on_seen, labels=form.LABEL_SELECTOR).run()

    async def on_switch_changed(self, event: Event) -> None:
        await self._write_for(event.data_as(SwitchState).job)

    async def on_job_started(self, event: Event) -> None:
        """Switches last from run to run, and each run has a ConfigMap of its own."""
        if (started := event.data_as(collector.Run)).owner:
            await self._write_for(started.job)

    async def _write_for(self, name: str) -> None:
        run = await self._latest_run(name)
        if run is None or run.owner is None:
            return
        empty = form.empty_for(run.owner)
        # The job may have been deleted, or its namespace.
        with suppress(errors.NotFoundError):
            while True:
                found = await self._kubernetes.get(CONFIG_MAP, *key_of(empty))
                job = await self._switches.find({"_id": run.job_uid})
                if job is None or (found is None and (run.ended_at or not job.state.revision)):
                    return
                if await self._reconcile(found or empty, job.uid, run.owner):
                    return

    async def _on_seen(self, old: Object | None, new: Object | None) -> None:
        if new is None or not new["metadata"]["name"].startswith(form.PREFIX):
            return
        namespace, name = key_of(new)
        uid, owner = form.annotations_of(new).get(form.JOB_UID), None
        if uid is None:
            run = await self._latest_run(f"{namespace}/{name.removeprefix(form.PREFIX)}")
            if run is None or run.owner is None or key_of(form.empty_for(run.owner)) != key_of(new):
                return
            uid, owner = run.job_uid, run.owner
        elif not await self._is_in(namespace, uid):
            return
        # If the ConfigMap has changed meanwhile, the watch reports that next.
        with suppress(errors.NotFoundError):
            await self._reconcile(new, uid, owner, was_just_written=True)

    async def _is_in(self, namespace: str, job_uid: str) -> bool:
        """The right to edit ConfigMaps in one namespace must not reach the jobs of another."""
        job = await self._switches.find({"_id": job_uid})
        run = job and await self._latest_run(job.name)
        return bool(run and run.owner and run.owner.namespace == namespace)

    async def _reconcile(
        self,
        found: Object,
        job_uid: str,
        owner: collector.KubernetesOwner | None,
        *,
        was_just_written: bool = False,
    ) -> bool:
        """Apply the edits in `found`, and write the outcome back. False if another wrote first."""
        problem = ""

        def choose(state: SwitchState) -> Change | None:
            nonlocal problem
            try:
                edits = form.edits_in(found, state, was_just_written=was_just_written)
            except errors.InvalidInputError as error:
                problem, edits = str(error), {}
            return Change(_AUTHOR, plain_switches(edits)) if edits else None

        state = await self._switches.change_if(job_uid, choose)
        wanted = form.brought_up_to(found, state, owner, problem)
        try:
            if "uid" not in found["metadata"]:
                await self._kubernetes.create(CONFIG_MAP, wanted)
            elif wanted != found:
                await self._kubernetes.replace(CONFIG_MAP, wanted)
        except (errors.AlreadyExistsError, errors.WrongStateError):
            return False
        except (errors.AccessDeniedError, errors.InvalidInputError) as error:
            # A quota, say, or a namespace that is being deleted. The switches work regardless.
            log.warning("the ConfigMap %s/%s was not written: %s", *key_of(found), error)
        return True

    async def _latest_run(self, job: str) -> collector.Run | None:
        with (
            suppress(errors.NotFoundError, errors.InvalidInputError),
            self._link.call(collector.JobsStub) as jobs,
        ):
            return (await jobs.get_job(collector.GetJobRequest(name=job))).run
        return None
