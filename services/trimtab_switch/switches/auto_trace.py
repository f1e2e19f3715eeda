"""Automatic tracing: turns a job's switches on while a diagnosis needs spans, and back after."""

from contextlib import suppress
from datetime import UTC, datetime

from trimtab_core.errors import NotFoundError
from trimtab_protos.trimtab.collector.v1 import Diagnosis
from trimtab_protos.trimtab.switch.v1 import SwitchState
from trimtab_runtime.events import Event
from trimtab_switch.decisions.changes import Change, auto_trace, end_of
from trimtab_switch.switches.store import SwitchStore


class AutoTracing:
    """Such a trace also ends by itself, after its steps or its time, as any limited switch does."""

    def __init__(self, switches: SwitchStore) -> None:
        self._switches = switches

    async def on_trace_wanted(self, event: Event) -> None:
        diagnosis = event.data_as(Diagnosis)
        until, steps = diagnosis.trace_until, diagnosis.trace_steps
        # An event that an outage held up asks for a trace that nobody waits for any more.
        if until is None or until <= datetime.now(UTC) or steps <= 0:
            return
        with suppress(NotFoundError):
            await self._switches.change_if(
                diagnosis.job_uid, lambda state: auto_trace(state, diagnosis.id, steps, until)
            )

    async def on_trace_done(self, event: Event) -> None:
        diagnosis = event.data_as(Diagnosis)

        def choose(state: SwitchState) -> Change | None:
            if state.diagnosis_id != diagnosis.id:
                return None
            return end_of([s for s in state.switches if s.users_setting is not None])

        with suppress(NotFoundError):
            await self._switches.change_if(diagnosis.job_uid, choose)
