"""The changes that no user asks for: a trace for a diagnosis, and the end of a limited switch.

Each rank also turns off by itself a switch that is out of time or steps. Doing it here makes the
stored state, and every subscriber, agree. An automatic trace is limited too, and ends the same way.
"""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

from trimtab_core.errors import NotFoundError
from trimtab_protos.trimtab.collector.v1 import Diagnosis, Run
from trimtab_protos.trimtab.switch.v1 import SwitchState
from trimtab_runtime.events import Event
from trimtab_switch.decisions.changes import Change, auto_trace, end_of
from trimtab_switch.decisions.delivery import is_spent
from trimtab_switch.switches.ranks import Ranks
from trimtab_switch.switches.store import SwitchStore


class AutomaticChanges:
    def __init__(self, switches: SwitchStore, ranks: Ranks) -> None:
        self._switches = switches
        self._ranks = ranks

    async def on_trace_wanted(self, event: Event) -> None:
        diagnosis = event.data_as(Diagnosis)
        until, steps = diagnosis.trace_until, diagnosis.trace_steps
        # An event that an outage held up asks for a trace that nobody waits for any more.
        if until is not None and until > datetime.now(UTC) and steps > 0:
            await self._change(
                diagnosis.job_uid, lambda state: auto_trace(state, diagnosis.id, steps, until)
            )

    async def on_trace_done(self, event: Event) -> None:
        diagnosis = event.data_as(Diagnosis)

        def choose(state: SwitchState) -> Change | None:
            traced = [s for s in state.switches if s.users_setting is not None]
            return end_of(traced) if state.diagnosis_id == diagnosis.id else None

        await self._change(diagnosis.job_uid, choose)

    async def expire(self) -> None:
        jobs = await self._switches.with_limits_to_check()
        # A switch may wait for ever for a run to make its steps, so most jobs here have no ranks.
        finishing = await self._ranks.with_a_finished_rank([job.uid for job in jobs])
        for job in jobs:
            followers = await self._ranks.followers(job.uid) if job.uid in finishing else []
            now = datetime.now(UTC)
            spent = {
                (switch.name, switch.revision)
                for switch in job.state.switches
                if is_spent(switch, followers, now)
            }
            if spent:
                await self._turn_off(job.uid, spent)

    async def on_job_ended(self, event: Event) -> None:
        """Steps that a run began to count and did not finish are not left for the next run."""
        run = event.data_as(Run)
        followers = await self._ranks.followers(run.job_uid, run.id)
        job = await self._switches.find({"_id": run.job_uid})
        if job is None or not followers or any(each.connected for each in followers):
            return
        seen = max(each.revision for each in followers)
        begun = {(s.name, s.revision) for s in job.state.switches if s.steps and s.revision <= seen}
        await self._turn_off(job.uid, begun)

    async def _turn_off(self, uid: str, settings: set[tuple[str, int]]) -> None:
        """`settings` are names with revisions, so a switch that was set anew is left alone."""
        await self._change(
            uid, lambda now: end_of([s for s in now.switches if (s.name, s.revision) in settings])
        )

    async def _change(self, uid: str, choose: Callable[[SwitchState], Change | None]) -> None:
        with suppress(NotFoundError):
            await self._switches.change_if(uid, choose)
