"""Updates each run's diagnosis state from its ranks' reports, and reviews it from time to time.

One rank is followed: its steps are judged as they arrive. That is enough, since ranks that wait
for each other keep one pace. Everything that needs all the ranks happens in a review. Both are
edits of the stored state, so any replica may do either, and a restart loses nothing.
"""

import asyncio
import dataclasses
import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

from trimtab_analysis import Analysis, Verdict, analyse, trace_from_batches
from trimtab_collector.diagnosis.decisions import conclusions, hang_rules, triggers
from trimtab_collector.diagnosis.decisions.answer import from_trace, in_the_light_of, what_is_wrong
from trimtab_collector.diagnosis.decisions.ranks import Launcher, Rank
from trimtab_collector.diagnosis.decisions.sightings import is_silent
from trimtab_collector.diagnosis.decisions.state import ActiveDiagnosis, RunDiagnoses
from trimtab_collector.diagnosis.decisions.window import Window, choose_window
from trimtab_collector.diagnosis.failure import Failures
from trimtab_collector.diagnosis.growth import Growths
from trimtab_collector.diagnosis.schedule import Schedule
from trimtab_collector.diagnosis.statuses import RankStatuses
from trimtab_collector.diagnosis.store import DiagnosisStore, key_of
from trimtab_collector.diff.earlier_runs import explain
from trimtab_collector.diff.summaries import Summaries
from trimtab_collector.jobs.catalog import Catalog
from trimtab_collector.jobs.members import Membership
from trimtab_collector.jobs.profiles import Listing, Profiles
from trimtab_collector.jobs.series import Series
from trimtab_core.errors import NotFoundError, UnavailableError
from trimtab_core.states import CauseName, DiagnosisState, RunState, Trigger
from trimtab_present.diffs import in_brief
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector.v1 import Diagnosis, Diff, Run, TimeSplit
from trimtab_runtime.events import Event

log = logging.getLogger(__name__)

_FOLLOWED_SECONDS = 10.0
_MAX_KNOWN_RUNS = 50_000
_KEPT_ANALYSES = 32
_OPENING_STEPS = 12


@dataclasses.dataclass
class SlowdownDetector:
    states: DiagnosisStore
    statuses: RankStatuses
    profiles: Profiles
    catalog: Catalog
    series: Series
    summaries: Summaries
    cool_down: timedelta
    hang_after: timedelta
    growths: Growths
    failures: Failures
    schedule: Schedule

    def __post_init__(self) -> None:
        # Each run's followed member, and until when to trust that. Spares other ranks a store read.
        self._followed: dict[str, tuple[str, float]] = {}
        # An open page asks about the same trace again and again.
        self._analysed: dict[tuple[str, int, datetime], Analysis] = {}

    async def on_report(self, member: Membership, report: native.ReportRequest) -> None:
        if member.rank is None:
            if report.HasField("standstill"):
                await self._on_standstill(member, report)
            return
        key = key_of(member.run_id, member.attempt)
        await self.statuses.record(member, report)
        if report.profile.slices:
            await self.profiles.record(member, report)
        followed, until = self._followed.get(key, ("", 0.0))
        known_steps = member.stored.get("counters", {}).get("steps", 0)
        has_stepped = report.batch.steps.number or report.counters.steps > known_steps
        if has_stepped and (followed == member.member_id or until < time.monotonic()):
            with _contained(f"cannot follow the steps of {member.job}"):
                await self._follow_steps(key, member, report)
        if report.status.traced.finished:
            self.review_soon(member)
        stall = report.status.stall
        workless = stall.seconds - stall.worked_seconds
        self.schedule.note_standstill(key, max(stall.still_seconds, workless))

    async def diagnose(self, run: Run, *, has_failed: bool = False) -> Diagnosis:
        """The present answer for a run's latest attempt."""
        answer = await self.growths.added_to(await self._diagnose_steps(run), run)
        return await self.failures.added_to(answer, run, has_failed=has_failed)

    async def _diagnose_steps(self, run: Run) -> Diagnosis:
        state = await self.review(key_of(run.id, run.attempt))
        if state is None:
            about = (run.job, run.job_uid, run.id, run.attempt)
            return Diagnosis("", *about, Trigger.REQUEST, DiagnosisState.UNKNOWN)
        answer = what_is_wrong(state)
        splits = await self.states.splits(answer.id) if answer else []
        if answer is None or all(each.cause == CauseName.UNEXPLAINED for each in answer.findings):
            # No diagnosis has named a cause, though a trace that the user took since may.
            ends = filter(None, (each.ended_at for each in state.diagnoses() if not each.findings))
            latest = await self._analyse_latest(state, max(ends, default=state.started_at))
            answer = from_trace(state, answer, latest)
        answer.splits = answer.splits or splits or await self.states.splits(state.opening_id)
        verdict = await self._verdict(state, await self.profiles.listing(run.id, run.attempt))
        answer = in_the_light_of(verdict, answer, state)
        return explain(answer, await self._against_earlier_run(state), state.explained)

    async def final_diagnosis(self, member: Membership, *, has_failed: bool) -> Diagnosis | None:
        """The answer for a launcher that is leaving. A fault here must not keep it from leaving."""
        with _contained(f"cannot give a verdict on {member.job}"):
            if has_failed:
                await self.failures.wait_for_peers(member)
            run = await self.catalog.get_run(member.run_id)
            answer = await self.diagnose(run, has_failed=has_failed)
            return dataclasses.replace(answer, splits=[])
        return None

    async def alarm(self, member: Membership) -> Diagnosis | None:
        key = key_of(member.run_id, member.attempt)
        state = await self.states.get_alarmed(key)
        if state and "hang" in state.active:
            # If the job has moved on without a step, no other report would have that noticed.
            self.schedule.note_standstill(key, self.hang_after.total_seconds())
            return state.active["hang"].diagnosis
        answer = what_is_wrong(state) if state and not state.is_closed else None
        return answer if answer and answer.state == DiagnosisState.SLOW else None

    def review_soon(self, member: Membership) -> None:
        self.schedule.soon(key_of(member.run_id, member.attempt))

    async def on_job_ended(self, event: Event) -> None:
        """Nobody leaves a run that is lost, and its next review may be far off."""
        run = event.data_as(Run)
        self.schedule.soon(key_of(run.id, run.attempt))

    async def try_to_review(self, key: str) -> None:
        """If it fails, the run stays due."""
        with suppress(UnavailableError), _contained(f"cannot review {key}"):
            await self.review(key)

    async def review(self, key: str) -> RunDiagnoses | None:
        """Does the slow work before the edit, so that reports do not wait for it."""
        seen = await self.states.get(key)
        if seen is None or seen.is_closed:
            return seen
        try:
            run = await self.catalog.get_run(seen.run_id)
        except NotFoundError:  # A report that was under way outlived the job's deletion.
            await self.states.discard(key)
            return None
        is_over = run.state != RunState.RUNNING or run.attempt != seen.attempt
        ranks = await self.statuses.ranks(seen.run_id, seen.attempt)
        now = datetime.now(UTC)
        launchers = await self.statuses.launchers(seen.run_id, seen.attempt)
        look = hang_rules.Look() if is_over else await self._look(seen, ranks, launchers, now)
        readings = [
            await self._read_trace(seen, active, ranks, is_over=is_over)
            for active in seen.active.values()
            if conclusions.wants_a_trace(active)
        ]
        listing = await self.profiles.listing(seen.run_id, seen.attempt)
        is_new = listing.version != seen.profiles_judged
        is_needed = (is_new and not look.is_still) or is_over or conclusions.awaits_a_verdict(seen)
        verdict = await self._verdict(seen, listing) if is_needed else Verdict()
        is_awaited = any(
            (each.trigger, each.state) == (Trigger.EARLIER_RUNS, DiagnosisState.TRACING)
            for each in seen.alarms
        )
        explained = in_brief(await self._against_earlier_run(seen)) if is_awaited else []
        earlier = None
        if triggers.is_ready_for_earlier_runs(seen):
            earlier = await self.states.earlier_than(seen, len({rank.rank for rank in ranks}))

        async def decide(state: RunDiagnoses | None) -> RunDiagnoses | None:
            if state is None or state.is_closed:
                return None
            state.explained = explained or state.explained
            triggers.after_ranks(state, ranks, self.cool_down, now)
            for reading in readings:
                conclusions.after_reading(state, reading, verdict, datetime.now(UTC))
            if is_needed:
                conclusions.after_verdict(state, verdict, listing.version, datetime.now(UTC))
            if earlier is not None and not state.has_met_earlier_runs:
                triggers.compare_with(state, earlier, self.cool_down, now)
            if is_over:
                succeeded = run.state == RunState.SUCCEEDED
                conclusions.end(state, now, succeeded=succeeded, verdict=verdict)
            elif state.pace.last_step == seen.pace.last_step or not look.finding:
                hang_rules.after_look(state, look, launchers, now)
            return state

        return await self.states.change(key, decide, is_review=True)

    async def _look(
        self, state: RunDiagnoses, ranks: list[Rank], launchers: list[Launcher], now: datetime
    ) -> hang_rules.Look:
        members: list[Rank | Launcher] = [*ranks, *launchers]
        if self.schedule.can_hear or not any(is_silent(each, now) for each in members):
            with _contained(f"cannot look for a hang of {state.job}"):
                given = (state, ranks, launchers, self.hang_after, now)
                # Only dumps take long to read, and a thread costs more than the rest does.
                if any(rank.stall and rank.stall.dumps for rank in ranks):
                    return await asyncio.to_thread(hang_rules.look_for_hang, *given)
                return hang_rules.look_for_hang(*given)
        return hang_rules.Look()

    async def _on_standstill(self, member: Membership, report: native.ReportRequest) -> None:
        await self.statuses.record(member, report)
        seconds = max(report.standstill.seconds, report.standstill.line_seconds)
        if not report.standstill.ranks or seconds < self.hang_after.total_seconds():
            return

        async def begin(state: RunDiagnoses | None) -> RunDiagnoses | None:
            """A run has no state until its first step, and may hang before that."""
            if state is None:
                return await self._new_state(member, datetime.now(UTC))
            return state.model_copy(update={"is_closed": False}) if state.is_closed else None

        key = key_of(member.run_id, member.attempt)
        await self.states.change(key, begin, is_review=False)
        self.schedule.note_standstill(key, seconds)
        self.schedule.soon(key)

    async def _verdict(self, state: RunDiagnoses, listing: Listing) -> Verdict:
        with _contained(f"cannot judge the profiles of {state.job}"):
            return await self.profiles.verdict(listing)
        return Verdict()

    async def _against_earlier_run(self, state: RunDiagnoses) -> Diff:
        if state.earlier_run_id:
            with _contained(f"cannot compare the runs of {state.job}"):
                return await self.summaries.diff(state.earlier_run_id, state.run_id)
        return Diff()

    async def _analyse_latest(self, state: RunDiagnoses, after: datetime) -> Analysis:
        """Analyses whatever has been traced since `after`, whoever asked for it."""
        ranks = await self.statuses.ranks(state.run_id, state.attempt)
        window = choose_window(ranks, after, datetime.now(UTC), wanted_steps=0, patient=False)
        if window is None:
            return Analysis()
        key = (state.run_id, window.first, window.periods[-1][1])
        if (found := self._analysed.get(key)) is None:
            if len(self._analysed) >= _KEPT_ANALYSES:
                self._analysed.clear()
            found = self._analysed[key] = await self._analyse(state, window, [], None)
        return found

    async def _follow_steps(
        self, key: str, member: Membership, report: native.ReportRequest
    ) -> None:
        steps = report.batch.steps

        async def decide(state: RunDiagnoses | None) -> RunDiagnoses | None:
            now = datetime.now(UTC)
            state = state or await self._new_state(member, now)
            if state.sequence < 0:
                state.auto_trace = bool(steps.number) and not report.status.no_auto_trace
                triggers.begin(state, now)
            if not state.followed_member:
                state.followed_member, state.pace.last_start_ns = member.member_id, None
            elif state.followed_member != member.member_id or report.sequence <= state.sequence:
                return None
            # A run that was marked as lost may report again.
            state.sequence, state.is_closed = report.sequence, False
            if steps.number:
                state.pace.add(steps.number[-1], steps.start_ns[:], steps.work[:])
                triggers.after_steps(state, self.cool_down, now)
            else:
                state.pace.last_step = report.counters.last_step
            return state

        state = await self.states.change(key, decide, is_review=False)
        if len(self._followed) >= _MAX_KNOWN_RUNS:
            self._followed.clear()
        if state is not None and state.followed_member:
            self._followed[key] = state.followed_member, time.monotonic() + _FOLLOWED_SECONDS
            if "hang" in state.active and state.followed_member == member.member_id:
                self.schedule.now(key)
            elif state.followed_member == member.member_id and (
                report.batch.checkpoints.number or triggers.is_ready_for_earlier_runs(state)
            ):
                self.review_soon(member)

    async def _new_state(self, member: Membership, now: datetime) -> RunDiagnoses:
        run = await self.catalog.get_run(member.run_id)
        return RunDiagnoses(
            job=member.job,
            job_uid=run.job_uid,
            run_id=run.id,
            attempt=member.attempt,
            started_at=run.started_at or now,
        )

    async def _read_trace(
        self, state: RunDiagnoses, active: ActiveDiagnosis, ranks: list[Rank], *, is_over: bool
    ) -> conclusions.Reading:
        diagnosis, now = active.diagnosis, datetime.now(UTC)
        is_late = diagnosis.trace_until is not None and now > diagnosis.trace_until
        reading = conclusions.Reading(diagnosis.id, active.trace_after, is_late)
        window = choose_window(
            ranks,
            active.trace_after,
            now,
            wanted_steps=diagnosis.trace_steps or _OPENING_STEPS,
            patient=not (is_over or is_late),
        )
        if window is None:
            return reading
        usual = await self.states.splits(active.usual_id)
        expected = conclusions.expected_slowdown(state, diagnosis)
        found = await self._analyse(state, window, usual, expected)
        if found.steps:
            await self.states.save_splits(diagnosis, found.splits)
        return dataclasses.replace(reading, until=window.ended_at, analysis=found)

    async def _analyse(
        self, state: RunDiagnoses, window: Window, usual: list[TimeSplit], expected: float | None
    ) -> Analysis:
        # Encoded, a large job's batches take a fraction of the memory.
        encoded: deque[bytes] = deque()
        spans_per_step: dict[str, float] = {}
        for since, until in window.periods:
            async for found in self.series.batches(state.run_id, since=since, until=until):
                if found.attempt == state.attempt and found.HasField("rank"):
                    encoded.append(found.SerializeToString())
                    if steps := found.batch.spans.step:
                        step_count = abs(steps[-1] - steps[0]) + 1
                        spans_per_step[found.member_id] = len(steps) / step_count

        def work() -> Analysis:
            first = window.first_affordable(sum(spans_per_step.values()))
            batches = _decoded(encoded, window.shifts)
            trace = trace_from_batches(batches, first_step=first, last_step=window.last)
            return analyse(trace, usual=usual, expected_slowdown=expected)

        with _contained(f"cannot analyse a trace of {state.job}"):
            return await asyncio.to_thread(work)
        return Analysis()


def _decoded(encoded: deque[bytes], shifts: dict[str, int]) -> Iterator[native.MemberBatch]:
    """Uses the batches up, and renumbers the steps of each member that has a shift."""
    while encoded:
        found = native.MemberBatch.FromString(encoded.popleft())
        if shift := shifts.get(found.member_id):
            batch = found.batch
            for column in (batch.steps.number, batch.spans.step, batch.checkpoints.number):
                column[:] = [step + shift for step in column]
        yield found


@contextmanager
def _contained(complaint: str) -> Iterator[None]:
    """A fault of ours with one job must not stop its reports, or the reviews of the others."""
    try:
        yield
    except UnavailableError:
        raise
    except Exception:
        log.exception("%s", complaint)
