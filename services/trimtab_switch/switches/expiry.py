"""Turns off the switches that are out of time or steps.

Each rank also does so by itself. This makes the record, and ClusterD's subscribers, agree.
"""

from contextlib import suppress
from datetime import UTC, datetime

from trimtab_core.errors import NotFoundError
from trimtab_protos.trimtab.collector.v1 import Run
from trimtab_protos.trimtab.switch.v1 import SwitchState
from trimtab_runtime.events import Event
from trimtab_switch.decisions import changes
from trimtab_switch.switches.ranks import Presence
from trimtab_switch.switches.store import Board


class Expiry:
    def __init__(self, board: Board, presence: Presence) -> None:
        self._board = board
        self._presence = presence

    async def sweep(self) -> None:
        jobs = await self._board.with_limits_to_check()
        # A switch may wait for ever for a run to make its steps, so most jobs here have no ranks.
        finishing = await self._presence.with_a_finished_rank([job.uid for job in jobs])
        for job in jobs:
            followers = await self._presence.followers(job.uid) if job.uid in finishing else []
            now = datetime.now(UTC)
            spent = {
                (switch.name, switch.revision)
                for switch in job.state.switches
                if changes.is_spent(switch, followers, now)
            }
            if spent:
                await self._turn_off(job.uid, spent)

    async def on_job_ended(self, event: Event) -> None:
        """Steps that a run began to count and did not finish are not left for the next run."""
        run = event.data_as(Run)
        followers = await self._presence.followers(run.job_uid, run.id)
        job = await self._board.find({"_id": run.job_uid})
        if job is None or not followers or any(each.connected for each in followers):
            return
        seen = max(each.revision for each in followers)
        begun = {(s.name, s.revision) for s in job.state.switches if s.steps and s.revision <= seen}
        await self._turn_off(job.uid, begun)

    async def _turn_off(self, uid: str, settings: set[tuple[str, int]]) -> None:
        """`settings` are names with revisions, so a switch that was set anew is left alone."""

        async def choose(state: SwitchState) -> changes.Change | None:
            return changes.end_of([s for s in state.switches if (s.name, s.revision) in settings])

        with suppress(NotFoundError):
            await self._board.change_if(uid, choose)
