"""Makes a run's summary from all that is stored of it."""

import asyncio
import shlex
from dataclasses import dataclass
from datetime import UTC, datetime

from trimtab_analysis.diff import diff_runs, summarize
from trimtab_collector.diff.setups import Setups
from trimtab_collector.diff.step_times import as_profile
from trimtab_collector.jobs.catalog import Catalog
from trimtab_collector.jobs.members import Members
from trimtab_collector.jobs.profiles import Profiles
from trimtab_collector.views.rollups import Rollups
from trimtab_core.setup import recordable
from trimtab_core.states import Fact
from trimtab_protos.trimtab.collector.v1 import Curve, Diff, Progress, Run, RunSummary, RunTotals


@dataclass
class Summaries:
    catalog: Catalog
    members: Members
    profiles: Profiles
    setups: Setups
    rollups: Rollups

    async def of_run(self, run: Run) -> RunSummary:
        await self.catalog.refresh([run])
        members = await self.members.of_attempt(run.id, run.attempt)
        listing = await self.profiles.listing(run.id, run.attempt)
        progress, ended_at = run.progress or Progress(), run.ended_at or datetime.now(UTC)
        totals = RunTotals(
            job=run.job,
            run_id=run.id,
            state=run.state,
            started_at=run.started_at,
            seconds=max(0.0, (ended_at - (run.started_at or ended_at)).total_seconds()),
            steps=progress.steps,
            ranks=progress.ranks,
            goodput=(await self.profiles.verdict(listing)).goodput,
            memory_peak_bytes=max((each.memory_peak_bytes for each in run.usage), default=0),
            gpu_memory_peak_bytes=max((e.gpu_memory_peak_bytes for e in run.usage), default=0),
        )
        setup = {
            f"{Fact.ARGUMENTS}": shlex.join(run.command),
            f"{Fact.HOSTS}": ", ".join(sorted({each.host for each in members if each.host})),
            f"{Fact.RANKS}": str(progress.ranks),
            **await self.setups.of_members(run, members),
        }
        profiles = [
            each for each in await self.profiles.chosen(listing) if each.attempt == run.attempt
        ]
        if not profiles and progress.steps:
            charts = (await self.rollups.current(run.job, run.id, run.attempt)).charts()
            profiles = [as_profile(charts.step_seconds or Curve())]
        summary = await asyncio.to_thread(summarize, profiles, totals, setup)
        summary.setup = recordable(summary.setup)
        return summary

    async def diff(self, old_id: str, new_id: str) -> Diff:
        old, new = [await self.of_run(await self.catalog.get_run(n)) for n in (old_id, new_id)]
        return await asyncio.to_thread(diff_runs, old, new)
