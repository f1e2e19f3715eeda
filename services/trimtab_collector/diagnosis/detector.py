"""Feeds each running job's case with what its ranks report, and reviews it from time to time.

One rank, the witness, has its steps judged as they arrive. That is enough, since ranks that wait
for each other keep one pace. Everything that needs all the ranks happens in a review. Both are
edits of the stored case, so any replica may do either, and a restart loses nothing.
"""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from trimtab_analysis import Analysis, Verdict, analyse
from trimtab_collector.diagnosis.decisions import triggers as rules
from trimtab_collector.diagnosis.decisions.answer import from_trace, in_the_light_of, what_is_wrong
from trimtab_collector.diagnosis.decisions.hang import is_silent
from trimtab_collector.diagnosis.decisions.ranks import Rank
from trimtab_collector.diagnosis.decisions.state import SLOW, Case, Inquiry
from trimtab_collector.diagnosis.decisions.window import Window, choose_window
from trimtab_collector.diagnosis.recording import Recording
from trimtab_collector.diagnosis.statuses import Signals
from trimtab_collector.diagnosis.store import Cases, key_of
from trimtab_collector.jobs.members import Membership
from trimtab_collector.jobs.profiles import Listing, Profiles
from trimtab_collector.jobs.registry import Registry
from trimtab_collector.jobs.series import Series
from trimtab_collector.jobs.summary import RUNNING, SUCCEEDED
from trimtab_core.errors import NotFoundError, UnavailableError
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector.v1 import Diagnosis, Run, TimeSplit
from trimtab_runtime.tasks import wait_for_signal

log = logging.getLogger(__name__)

_WITNESS_SECONDS = 10.0
_MAX_KNOWN_WITNESSES = 10_000
_KEPT_ANALYSES = 32
_REVIEWS_AT_ONCE = 8
# Lets the reports of a job's other ranks arrive, which would each ask for the same review.
_GATHER_SECONDS = 0.03
# A review reads every rank. Without a rest, a thousand that leave one by one would each cause one.
_REST_FACTOR = 4
_LONGEST_REST_SECONDS = 0.5
# Ranks need this long to find us again, and must not be taken for silent meanwhile.
_BACK_FOR_SECONDS = 15.0
_OPENING_STEPS = 12


class Detective:
    def __init__(
        self,
        cases: Cases,
        signals: Signals,
        profiles: Profiles,
        registry: Registry,
        series: Series,
        policy: rules.Policy,
    ) -> None:
        self._cases = cases
        self._signals = signals
        self._profiles = profiles
        self._registry = registry
        self._series = series
        self._policy = policy
        # Spares the other ranks' reports a look at the store: each case's witness, and until when.
        self._witnesses: dict[str, tuple[str, float]] = {}
        # An open page asks about the same trace again and again.
        self._analysed: dict[tuple[str, int, datetime], Analysis] = {}
        self._to_review: set[str] = set()
        self._has_work = asyncio.Event()
        self._listening_since = time.monotonic()

    async def on_report(self, member: Membership, report: native.ReportRequest) -> None:
        if member.rank is None:
            return
        key = key_of(member.run_id, member.attempt)
        await self._signals.record(member, report)
        if report.profile.slices:
            await self._profiles.record(member, report)
        witness, until = self._witnesses.get(key, ("", 0.0))
        if report.batch.steps.number and (witness == member.member_id or until < time.monotonic()):
            with _contained(f"cannot follow the steps of {member.job}"):
                await self._follow_steps(key, member, report)
        if report.status.traced.finished:
            self.review_soon(member)

    async def diagnose(self, run: Run) -> Diagnosis:
        """The present answer for a run's latest attempt."""
        case = await self.review(key_of(run.id, run.attempt))
        if case is None:
            return Diagnosis("", run.job, run.job_uid, run.id, run.attempt, "request", "unknown")
        answer = what_is_wrong(case)
        splits = await self._cases.splits(answer.id) if answer else []
        if answer is None or all(each.cause == "unexplained" for each in answer.findings):
            # No inquiry has named a cause, though a trace that the user took since may.
            ends = filter(None, (each.ended_at for each in case.diagnoses() if not each.findings))
            latest = await self._analyse_latest(case, max(ends, default=case.started_at))
            answer = from_trace(case, answer, latest or Analysis())
        answer.splits = answer.splits or splits or await self._cases.splits(case.opening_id)
        verdict = await self._verdict(case, await self._profiles.listing(run.id, run.attempt))
        return in_the_light_of(verdict, answer, case)

    async def last_word(self, member: Membership) -> Diagnosis | None:
        """For a launcher that leaves. Whatever goes wrong here, it must be able to."""
        with _contained(f"cannot give a verdict on {member.job}"):
            answer = await self.diagnose(await self._registry.get_run(member.run_id))
            return dataclasses.replace(answer, splits=[])
        return None

    async def alarm(self, member: Membership) -> Diagnosis | None:
        case = await self._cases.get(key_of(member.run_id, member.attempt))
        answer = what_is_wrong(case) if case and not case.is_closed else None
        return answer if answer and answer.state == SLOW else None

    def review_soon(self, member: Membership) -> None:
        self._to_review.add(key_of(member.run_id, member.attempt))
        self._has_work.set()

    async def run(self) -> None:
        self._listening_since = time.monotonic()
        slots = asyncio.Semaphore(_REVIEWS_AT_ONCE)

        # Each in a task of its own, so that a large job's analysis holds up no other job's.
        under_way: dict[str, asyncio.Task[None]] = {}

        async def review(key: str) -> None:
            async with slots:
                started = time.monotonic()
                # The case stays due, and the outage shows in the loop below.
                with suppress(UnavailableError), _contained(f"cannot review {key}"):
                    await self.review(key)
            took = time.monotonic() - started
            await asyncio.sleep(min(_REST_FACTOR * took, _LONGEST_REST_SECONDS))
            del under_way[key]
            if key in self._to_review:
                self._has_work.set()

        try:
            while True:
                waiting_since = time.monotonic()
                await wait_for_signal(self._has_work, 1)
                await asyncio.sleep(_GATHER_SECONDS)
                busy = set(under_way)
                due = set(await self._cases.due()) - busy
                if time.monotonic() - waiting_since > _BACK_FOR_SECONDS / 3:
                    self._listening_since = time.monotonic()
                for key in (self._to_review | due) - under_way.keys():
                    self._to_review.discard(key)
                    under_way[key] = asyncio.create_task(review(key), name="review")
        finally:
            for task in under_way.values():
                task.cancel()

    async def review(self, key: str) -> Case | None:
        """The slow work comes before the edit, which the witness's reports must not wait for."""
        seen = await self._cases.get(key)
        if seen is None or seen.is_closed:
            return seen
        try:
            run = await self._registry.get_run(seen.run_id)
        except NotFoundError:  # A report that was under way outlived the job's deletion.
            await self._cases.discard(key)
            return None
        is_over = run.state != RUNNING or run.attempt != seen.attempt
        ranks = await self._signals.ranks(seen.run_id, seen.attempt)
        now = datetime.now(UTC)
        can_hear = time.monotonic() - self._listening_since > _BACK_FOR_SECONDS
        readings = [
            await self._read_trace(seen, inquiry, ranks, is_over=is_over)
            for inquiry in seen.inquiries.values()
            if rules.wants_a_trace(inquiry)
        ]
        listing = await self._profiles.listing(seen.run_id, seen.attempt)
        is_needed = listing.version != seen.profiles_judged or rules.awaits_a_verdict(seen)
        verdict = await self._verdict(seen, listing) if is_needed or is_over else None
        earlier = None
        if rules.is_ready_for_earlier_runs(seen):
            earlier = await self._cases.earlier_than(seen, len({rank.rank for rank in ranks}))

        async def decide(case: Case | None) -> Case | None:
            if case is None or case.is_closed:
                return None
            rules.after_ranks(case, ranks, self._policy, now)
            for reading in readings:
                rules.after_reading(case, reading, verdict or Verdict(), datetime.now(UTC))
            if verdict is not None:
                rules.after_verdict(case, verdict, listing.version, datetime.now(UTC))
            if earlier is not None and not case.has_met_earlier_runs:
                rules.compare_with(case, earlier, self._policy, now)
            if is_over:
                rules.end(case, now, succeeded=run.state == SUCCEEDED, verdict=verdict)
            elif can_hear or not any(is_silent(rank, now) for rank in ranks):
                rules.look_for_hang(case, ranks, self._policy, now)
            return case

        return await self._cases.change(key, decide, is_review=True)

    async def _verdict(self, case: Case, listing: Listing) -> Verdict:
        with _contained(f"cannot judge the profiles of {case.job}"):
            return await self._profiles.verdict(listing)
        return Verdict()

    async def _analyse_latest(self, case: Case, after: datetime) -> Analysis | None:
        """Of whatever has been traced since then, by anyone."""
        ranks = await self._signals.ranks(case.run_id, case.attempt)
        window = choose_window(ranks, after, datetime.now(UTC), wanted_steps=0, patient=False)
        if window is None:
            return None
        key = (case.run_id, window.first, window.periods[-1][1])
        if (found := self._analysed.get(key)) is None:
            if len(self._analysed) >= _KEPT_ANALYSES:
                self._analysed.clear()
            found = self._analysed[key] = await self._analyse(case, window, [], None)
        return found

    async def _follow_steps(
        self, key: str, member: Membership, report: native.ReportRequest
    ) -> None:
        steps = report.batch.steps

        async def decide(case: Case | None) -> Case | None:
            now = datetime.now(UTC)
            case = case or await self._new_case(member, report, now)
            if not case.witness:
                case.witness, case.pace.last_start_ns = member.member_id, None
            elif case.witness != member.member_id or report.sequence <= case.sequence:
                return None
            # A run that was taken for lost may speak again.
            case.sequence, case.is_closed = report.sequence, False
            case.pace.add(steps.number[-1], steps.start_ns, steps.work)
            rules.after_steps(case, self._policy, now)
            return case

        case = await self._cases.change(key, decide, is_review=False)
        if len(self._witnesses) >= _MAX_KNOWN_WITNESSES:
            self._witnesses.clear()
        if case is not None and case.witness:
            self._witnesses[key] = (case.witness, time.monotonic() + _WITNESS_SECONDS)
            if case.witness == member.member_id and (
                report.batch.checkpoints.number or rules.is_ready_for_earlier_runs(case)
            ):
                self.review_soon(member)

    async def _new_case(
        self, member: Membership, report: native.ReportRequest, now: datetime
    ) -> Case:
        run = await self._registry.get_run(member.run_id)
        case = Case(
            job=member.job,
            job_uid=run.job_uid,
            run_id=run.id,
            attempt=member.attempt,
            started_at=run.started_at or now,
            auto_trace=not report.status.no_auto_trace,
        )
        rules.begin(case, now)
        return case

    async def _read_trace(
        self, case: Case, inquiry: Inquiry, ranks: list[Rank], *, is_over: bool
    ) -> rules.Reading:
        diagnosis, now = inquiry.diagnosis, datetime.now(UTC)
        is_late = diagnosis.trace_until is not None and now > diagnosis.trace_until
        reading = rules.Reading(diagnosis.id, inquiry.trace_after, is_late)
        window = choose_window(
            ranks,
            inquiry.trace_after,
            now,
            wanted_steps=diagnosis.trace_steps or _OPENING_STEPS,
            patient=not (is_over or is_late),
        )
        if window is None:
            return reading
        usual = await self._cases.splits(inquiry.usual_id)
        found = await self._analyse(case, window, usual, rules.expected_slowdown(case, diagnosis))
        if found.steps:
            await self._cases.save_splits(diagnosis, found.splits)
        return dataclasses.replace(reading, until=window.ended_at, analysis=found)

    async def _analyse(
        self, case: Case, window: Window, usual: list[TimeSplit], expected: float | None
    ) -> Analysis:
        recording = Recording(window)
        for since, until in window.periods:
            async for found in self._series.batches(case.run_id, since=since, until=until):
                if found.attempt == case.attempt and found.HasField("rank"):
                    recording.add(found)

        def work() -> Analysis:
            return analyse(recording.trace(), usual=usual, expected_slowdown=expected)

        with _contained(f"cannot analyse a trace of {case.job}"):
            return await asyncio.to_thread(work)
        return Analysis()


@contextmanager
def _contained(complaint: str) -> Iterator[None]:
    """A fault of ours with one job must not stop its reports, or the reviews of the others."""
    try:
        yield
    except UnavailableError:
        raise
    except Exception:
        log.exception("%s", complaint)
