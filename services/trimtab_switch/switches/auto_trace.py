"""Lends a job's switches to the collector's diagnosis, and takes them back."""

from contextlib import suppress
from datetime import UTC, datetime

from trimtab_core.errors import NotFoundError
from trimtab_protos.trimtab.collector.v1 import Diagnosis
from trimtab_protos.trimtab.switch.v1 import SwitchState
from trimtab_runtime.events import Event
from trimtab_switch.decisions import changes
from trimtab_switch.switches.store import Board


class Lending:
    """A loan also ends by itself, after its steps or at its time, as any limited switch does."""

    def __init__(self, board: Board) -> None:
        self._board = board

    async def on_trace_wanted(self, event: Event) -> None:
        diagnosis = event.data_as(Diagnosis)
        until = diagnosis.trace_until

        async def choose(state: SwitchState) -> changes.Change | None:
            # An event that an outage held up asks for a trace that nobody waits for any more.
            if until is None or until <= datetime.now(UTC) or diagnosis.trace_steps <= 0:
                return None
            return changes.borrow(state, diagnosis.id, diagnosis.trace_steps, until)

        with suppress(NotFoundError):
            await self._board.change_if(diagnosis.job_uid, choose)

    async def on_trace_done(self, event: Event) -> None:
        diagnosis = event.data_as(Diagnosis)

        async def choose(state: SwitchState) -> changes.Change | None:
            if state.diagnosis_id != diagnosis.id:
                return None
            return changes.end_of([s for s in state.switches if s.users_setting is not None])

        with suppress(NotFoundError):
            await self._board.change_if(diagnosis.job_uid, choose)
