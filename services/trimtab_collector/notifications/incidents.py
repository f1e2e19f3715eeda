"""Turns the collector's events into waiting messages."""

from dataclasses import dataclass

from trimtab_collector.diagnosis.failure import Failures
from trimtab_collector.diagnosis.store import key_of
from trimtab_collector.jobs.catalog import Catalog
from trimtab_collector.notifications.decisions import incident
from trimtab_collector.notifications.queue import Queue
from trimtab_core.errors import NotFoundError
from trimtab_core.states import CauseName, RunState, Trigger
from trimtab_protos.trimtab.collector.v1 import Diagnosis, IdleJob, Run, SuspectHost
from trimtab_runtime.delivery.consumer import EventHandler
from trimtab_runtime.events import Event
from trimtab_runtime.store import Document


@dataclass(frozen=True)
class Incidents:
    queue: Queue
    catalog: Catalog
    failures: Failures

    @property
    def job_handlers(self) -> dict[str, EventHandler]:
        return {
            "job.diagnosed": self._on_diagnosed,
            "job.ended": self._on_ended,
            "job.idle": self._on_idle,
        }

    async def on_suspect_host(self, event: Event) -> None:
        """Each namespace that the host has hurt gets an event of its own."""
        namespace = event.subject.partition("/")[0]
        found = incident.of_suspect_host(event.data_as(SuspectHost), namespace, event.time)
        await self.queue.add(found, await self.queue.listeners(namespace, event.time))

    async def _on_idle(self, event: Event) -> None:
        idle = event.data_as(IdleJob)
        if idle.gpus and (listeners := await self._listeners(event)):
            state = await self.failures.states.get(key_of(idle.run_id, idle.attempt))
            hang = state.active.get("hang") if state else None
            found = incident.of_idle_job(idle, hang.diagnosis.id if hang else "", event.time)
            await self.queue.add(found, listeners)

    async def _on_diagnosed(self, event: Event) -> None:
        if not (event.data.get("findings") and (listeners := await self._listeners(event))):
            return
        if found := incident.of_diagnosis(event.data_as(Diagnosis), event.time):
            await self.queue.add(found, listeners)

    async def _on_ended(self, event: Event) -> None:
        if not (event.data.get("failure") and (listeners := await self._listeners(event))):
            return
        run = event.data_as(Run)
        if incident.is_worth_telling(run) and not await self._was_found_again(run):
            found = incident.of_ending(run, await self._ending(run), event.time)
            await self.queue.add(found, listeners)

    async def _listeners(self, event: Event) -> list[Document]:
        found = await self.queue.listeners(event.subject.partition("/")[0], event.time)
        is_deleted = found and await self.catalog.was_deleted_after(event.subject, event.time)
        return [] if is_deleted else found

    async def _was_found_again(self, run: Run) -> bool:
        """Whether a lost run has reported since, so that the event is no longer true."""
        if run.state != RunState.LOST:
            return False
        try:
            now = await self.catalog.get_run(run.id)
        except NotFoundError:
            return True
        return now.attempt == run.attempt and now.state != RunState.LOST

    async def _ending(self, run: Run) -> Diagnosis:
        """What ended the run. If that was a hang, this is its diagnosis, brought to an end."""
        known = Diagnosis("", run.job, run.job_uid, run.id, run.attempt)
        if run.failure and run.failure.cause == CauseName.HANG:
            state = await self.failures.states.get(key_of(run.id, run.attempt))
            hangs = [d for d in state.diagnoses() if d.trigger == Trigger.HANG] if state else []
            known = hangs[0] if hangs else known
        return await self.failures.added_to(known, run)
