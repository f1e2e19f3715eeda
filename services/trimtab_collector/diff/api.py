"""The API that compares two runs."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from trimtab_analysis.diff import check_summary, diff_runs
from trimtab_collector.diff.summaries import Summaries
from trimtab_core.errors import InvalidInputError, NotFoundError
from trimtab_core.names import full_name
from trimtab_present.wording import counted
from trimtab_protos.trimtab.collector import v1 as api
from trimtab_runtime.access import Access, allow

_MOST_RUNS = 500
_MOST_PASSED_OVER = 10
_HIGHEST_THRESHOLD = 10_000


class DiffsApi(api.DiffsBase):
    def __init__(self, summaries: Summaries) -> None:
        self._summaries = summaries
        self._catalog = summaries.catalog

    @allow(Access.GUEST, "job")
    async def summarize_run(self, message: api.SummarizeRunRequest) -> api.RunSummary:
        runs = await self._catalog.list_runs(full_name(message.job), _MOST_RUNS)
        return await self._summaries.of_run(await self._find(runs, message.run, "run"))

    @allow(Access.GUEST, "job")
    async def diff_runs(self, message: api.DiffRunsRequest) -> api.Diff:
        if not 0 <= (message.fail_on_slowdown or 0) <= _HIGHEST_THRESHOLD:
            raise InvalidInputError("fail_on_slowdown: must be a share, such as 0.1 for 10%")
        if message.baseline is not None:
            if message.old_run:
                raise InvalidInputError("baseline: give this or old_run, and not both")
            check_summary(message.baseline, "baseline")
        runs = await self._catalog.list_runs(full_name(message.job), _MOST_RUNS)
        run = await self._find(runs, message.new_run, "new_run")
        new, passed_over = await self._summaries.of_run(run), 0
        if message.baseline is not None:
            old = message.baseline
        elif message.old_run:
            old = await self._summaries.of_run(await self._find(runs, message.old_run, "old_run"))
        else:
            old, passed_over = await self._before(runs, run, needs_steps=bool(new.blocks))
        diff = await asyncio.to_thread(diff_runs, old, new, message.fail_on_slowdown)
        if passed_over:
            between = counted(passed_over, "run")
            diff.notes.insert(0, f"Passed over, for too few steps: {between} between these two.")
        return diff

    async def _find(self, runs: Sequence[api.Run], start: str, field: str) -> api.Run:
        """`runs` are the job's latest, newest first. An older one needs its whole id."""
        if not runs:
            raise NotFoundError("job: it has no runs; `trimtab run` makes one")
        if not start:
            return runs[0]
        found = [each for each in runs if each.id.startswith(start)]
        if len(found) == 1:
            return found[0]
        if found and start not in [each.id for each in found]:
            raise InvalidInputError(
                f"{field}: {len(found)} ids begin with {start}; give more of it"
            )
        job = runs[0].job
        with suppress(NotFoundError):
            if (run := await self._catalog.get_run(start)).job == job:
                return run
        raise NotFoundError(f"no such run of {job}: {start}; `trimtab jobs {job}` lists them")

    async def _before(
        self, runs: Sequence[api.Run], new: api.Run, *, needs_steps: bool
    ) -> tuple[api.RunSummary, int]:
        """The last earlier run that can be timed, or else the last, and how many lie between."""
        ids = [each.id for each in runs]
        earlier = runs[ids.index(new.id) + 1 :] if new.id in ids else []
        if not earlier:
            raise NotFoundError(
                f"job: {new.job} has no earlier run to compare with; run it again, or name a file "
                "from `trimtab diff JOB --save FILE` before the job"
            )
        for number, run in enumerate(earlier[:_MOST_PASSED_OVER] if needs_steps else ()):
            if (summary := await self._summaries.of_run(run)).blocks:
                return summary, number
        return await self._summaries.of_run(earlier[0]), 0
