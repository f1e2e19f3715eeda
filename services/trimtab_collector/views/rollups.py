"""Keeps each run's roll-up in step with its stored batches.

A report only marks its run as behind. Catching up reads the batches between each member's cursor
and its latest report, and saves the sums with the cursors in one write. So a repeated report
counts once, and any replica may do it at any time. A crash loses the marks, and then the run's
next report or its end makes up for it.
"""

from datetime import UTC, datetime, timedelta

from trimtab_collector.jobs.load import Load
from trimtab_collector.jobs.members import Members
from trimtab_collector.jobs.series import Series
from trimtab_collector.views.rollup import Cursor, Rollup
from trimtab_core.errors import UnavailableError
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector.v1 import Run
from trimtab_runtime.events import Event
from trimtab_runtime.store import Document, Edit, Index, Store

CATCH_UP_SECONDS = 30
# Added at once, since NumPy's cost is in its calls, and no more, so that reports are not held up.
_ROWS_AT_ONCE = 10_000


class Rollups:
    def __init__(
        self, store: Store, members: Members, series: Series, load: Load, retention: timedelta
    ) -> None:
        self._members = members
        self._series = series
        self._load = load
        self._behind: dict[tuple[str, int], str] = {}
        expiring = Index([("changed_at", 1)], expire_seconds=retention.total_seconds())
        # Not journaled, since what a crash loses is worked out again.
        self._rollups = store.collection(
            "rollups", indexes=[Index([("job", 1)]), expiring], journaled=False
        )

    def note_report(self, job: str, run_id: str, attempt: int) -> None:
        self._behind[run_id, attempt] = job

    async def catch_up(self) -> None:
        for key in list(self._behind):
            await self._load.spare_time()
            try:
                if job := self._behind.pop(key, ""):
                    await self.current(job, *key)
            except UnavailableError:
                self._behind[key] = job
                raise

    async def on_job_ended(self, event: Event) -> None:
        """Catches up at once, since the last batches of a run that nobody views could expire."""
        run = event.data_as(Run)
        self._behind.pop((run.id, run.attempt), None)
        await self.current(run.job, run.id, run.attempt)

    async def current(self, job: str, run_id: str, attempt: int) -> Rollup:
        """The roll-up, with every report that has been acknowledged."""

        async def decide(stored: Document | None) -> Edit | None:
            reported = await self._members.sequences(run_id, attempt)
            rollup = Rollup(stored)
            cursors = rollup.cursors
            if new := reported.keys() - cursors.keys():
                # A launcher that stayed is read on from its cursor of the attempt before.
                key = {"_id": f"{run_id}/{attempt - 1}"}
                passed = Rollup(await self._rollups.find_one(key)).cursors if attempt > 1 else {}
                cursors |= {m: Cursor(passed.get(m, Cursor()).sequence) for m in new}
            missing = {
                member: (cursors[member].sequence, sequence)
                for member, sequence in reported.items()
                if sequence > cursors[member].sequence
            }
            if not missing:
                return None
            await self._add(rollup, missing, attempt)
            for member, (_, sequence) in missing.items():
                cursors[member].sequence = sequence
            return Edit({**rollup.dump(), "job": job, "changed_at": datetime.now(UTC)})

        return Rollup(await self._rollups.edit(f"{run_id}/{attempt}", decide))

    async def delete(self, job: str) -> None:
        await self._rollups.delete({"job": job})

    async def _add(self, rollup: Rollup, missing: dict[str, tuple[int, int]], attempt: int) -> None:
        pending: list[native.MemberBatch] = []
        rows = 0
        async for found in self._series.batches_between(missing):
            # A launcher outlives the restarts of its ranks, and has batches of earlier attempts.
            if found.attempt != attempt:
                continue
            pending.append(found)
            rows += 1 + len(found.batch.steps.number) + len(found.batch.samples.time_ns)
            if rows >= _ROWS_AT_ONCE:
                rollup.add(pending)
                pending, rows = [], 0
        rollup.add(pending)
