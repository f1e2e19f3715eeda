"""Works out runs' accounts from what the collector has stored, and keeps the ledger up to date.

An account is derived and never counted up, so any replica may write it, at any time and any number
of times. No report and no event takes part: runs that have ended are found in the store, in the
order of their last change, and so are those that ended before there was a ledger.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from trimtab_collector.diagnosis.detector import SlowdownDetector
from trimtab_collector.diagnosis.store import key_of as case_key
from trimtab_collector.fleet.decisions.account import Account, pack, started_at, stays_of
from trimtab_collector.fleet.decisions.activity import Activity
from trimtab_collector.fleet.decisions.attempts import Attempt, Ending, attempts_of, befell
from trimtab_collector.fleet.decisions.hours import Cause, Spell
from trimtab_collector.fleet.ledger import Ledger, key_of
from trimtab_collector.jobs.catalog import ENDED
from trimtab_collector.jobs.load import Load
from trimtab_collector.jobs.members import Members
from trimtab_core.errors import UnavailableError
from trimtab_core.states import CauseName, RunState
from trimtab_protos.trimtab.collector.v1 import Diagnosis, Run
from trimtab_runtime.store import Document, Store

log = logging.getLogger(__name__)

RUN_FIELDS = (
    "job",
    "job_uid",
    "attempt",
    "state",
    "started_at",
    "exit_code",
    "failure",
    "revision",
)

_PAGE = 100
_PAUSE_SECONDS = 5.0
# A run's change can be read within this long of the time that its replica gave it.
_SLACK = timedelta(seconds=60)
_MOST_SPELLS = 2000
_MOST_SUMMARY = 300


@dataclass
class Bookkeeper:
    store: Store
    ledger: Ledger
    members: Members
    detector: SlowdownDetector
    load: Load
    idle_after: float
    # On the leader: by account and host, what has been seen of the running runs.
    seen: dict[str, dict[str, Activity]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._runs = self.detector.catalog.runs
        self._progress = self.store.collection("accounts_progress")
        self._catching_up = asyncio.Lock()

    async def run(self) -> None:
        while True:
            await self.catch_up()
            await asyncio.sleep(_PAUSE_SECONDS)

    async def catch_up(self) -> None:
        """Writes the account of every run that has ended since its account was last written."""
        async with self._catching_up:
            settled = datetime.now(UTC) - _SLACK
            stored = await self._progress.find_one({"_id": "ended"})
            done_to = stored["changed_at"] if stored else datetime.fromtimestamp(0, UTC)
            page: list[Document] = []
            async for run in self._runs.scan(
                {**ENDED, "changed_at": {"$gte": done_to}},
                fields=dict.fromkeys((*RUN_FIELDS, "changed_at"), 1),
                sort=[("changed_at", 1)],
            ):
                page.append(run)
                if len(page) == _PAGE:
                    await self._close(page, min(run["changed_at"], settled))
                    page = []
                    await self.load.spare_time()
            if page:
                await self._close(page, settled)

    async def write_by_id(self, run_ids: Sequence[str]) -> None:
        for first in range(0, len(run_ids), _PAGE):
            if first:
                await self.load.spare_time()
            query = {"_id": {"$in": list(run_ids[first : first + _PAGE])}}
            read_at = datetime.now(UTC)
            runs = await self._runs.find(query, fields=dict.fromkeys(RUN_FIELDS, 1))
            await self._write(runs, read_at)

    async def write_latest(self) -> None:
        """For an answer. More than a page of running runs are left to the leader's rounds."""
        query = {"state": RunState.RUNNING}
        running = await self._runs.find(query, fields={"_id": 1}, limit=_PAGE + 1)
        if len(running) <= _PAGE:
            await self.write_by_id([run["_id"] for run in running])
        await self.catch_up()

    async def before_delete(self, job: str) -> None:
        runs = await self._runs.find({"job": job}, fields=dict.fromkeys(RUN_FIELDS, 1))
        for first in range(0, len(runs), _PAGE):
            await self._write_outdated(runs[first : first + _PAGE])
        await self.ledger.seal(job)

    async def _close(self, runs: Sequence[Document], done_to: datetime) -> None:
        await self._write_outdated(runs)
        await self._progress.update(
            {"_id": "ended"}, {"$max": {"changed_at": done_to}}, upsert=True
        )

    async def _write_outdated(self, runs: Sequence[Document]) -> None:
        read_at = datetime.now(UTC)
        known = await self.ledger.find([key_of(run) for run in runs], "final_for")
        outdated = [r for r in runs if known.get(key_of(r), {}).get("final_for") != r["revision"]]
        await self._write(outdated, read_at)

    async def _write(self, runs: Sequence[Document], read_at: datetime) -> None:
        if not runs:
            return
        ids = [run["_id"] for run in runs]
        found, cases, earlier = await asyncio.gather(
            self.members.of_runs(ids),
            self._cases(runs),
            self.ledger.find([key_of(run) for run in runs], "spells", "endings", "activity"),
        )
        members = defaultdict(list)
        for member in found:
            members[member["run_id"]].append(member)

        async def write(run: Document) -> None:
            try:
                stored = earlier.get(key_of(run), {})
                account, more = await self._account(run, members[run["_id"]], cases, stored)
                await self.ledger.save(account, read_at, more)
            except UnavailableError:
                raise
            except Exception:  # A fault of ours with one run must not cost the others theirs.
                log.exception("cannot count the hours of %s", run["job"])

        writes = [write(run) for run in runs if members[run["_id"]]]
        for error in await asyncio.gather(*writes, return_exceptions=True):
            if error is not None:
                raise error

    async def _cases(self, runs: Sequence[Document]) -> dict[tuple[str, int], Document]:
        """The diagnoses of a run that has only just ended are concluded first."""
        states, ids = self.detector.states, [run["_id"] for run in runs]
        ended = {run["_id"] for run in runs if run["state"] != RunState.RUNNING}
        cases = await states.of_runs(ids)
        if unfinished := [c for c in cases if c["run_id"] in ended and not c.get("is_closed")]:
            for case in unfinished:
                await self.detector.review(case_key(case["run_id"], case["attempt"]))
            cases = await states.of_runs(ids)
        return {(case["run_id"], case["attempt"]): case for case in cases}

    async def _account(
        self,
        run: Document,
        members: Sequence[Document],
        cases: dict[tuple[str, int], Document],
        stored: Document,
    ) -> tuple[Account, Document]:
        """`stored` remembers the spells and endings whose evidence may since have expired."""
        key, hang_after = key_of(run), self.detector.hang_after.total_seconds()
        spells = {name: Spell(Cause(c), *rest) for name, c, *rest in stored.get("spells", ())}
        endings = {number: Ending(*rest) for number, *rest in stored.get("endings", ())}
        attempts, outcomes = attempts_of(members, started_at(run, members)), []
        for attempt in attempts:
            attempt.case = cases.get((run["_id"], attempt.number), {})
            is_past, loss = attempt.number < run["attempt"], f"attempt {attempt.number}"
            is_known = is_past and attempt.number in endings
            attempt.ending = (
                endings[attempt.number] if is_known else await self._ending(run, attempt)
            )
            if is_past and attempt.ending:
                endings[attempt.number] = attempt.ending
            if (attempt.ending and not is_known) or any(attempt.replaced_pods()):
                attempt.saves = await self.detector.statuses.saved_at(run["_id"], attempt.number)
            new, outcome = befell(attempt, hang_after)
            if is_known:
                new.pop(loss, None)
            else:
                # A run that was taken for lost may have come back.
                spells.pop(loss, None)
            for name, spell in new.items():
                # When a hang began can be told only until the next step is made.
                began = spells[name].start if name in spells and spell.cause == Cause.HUNG else None
                spells[name] = spell._replace(start=min(began or spell.start, spell.start))
            outcomes += [outcome] if outcome else []

        seen = self.seen.get(key) or activity_in(stored)
        stays = stays_of(run, attempts, seen, self.idle_after)
        entries, has_gpus, words = pack(stays, list(spells.values()), self.idle_after)
        end = max(attempt.end for attempt in attempts)
        largest = sorted(spells.items(), key=lambda each: each[1].start - each[1].end)
        more: Document = {
            "run_id": run["_id"],
            "words": words,
            "spells": [_stored_spell(*each) for each in largest[:_MOST_SPELLS]],
            "endings": [(number, *ending) for number, ending in endings.items()][-_MOST_SPELLS:],
            "final_for": None if run["state"] == RunState.RUNNING else run["revision"],
        }
        if key in self.seen:
            more["activity"] = [{"host": host, **each.dump()} for host, each in seen.items()]
        return Account(key, run["job"], list(stays), has_gpus, entries, outcomes, end), more

    async def _ending(self, run: Document, attempt: Attempt) -> Ending | None:
        is_last = attempt.number >= run["attempt"]
        is_well = run["state"] in (RunState.RUNNING, RunState.SUCCEEDED, RunState.SUSPENDED)
        if is_well if is_last else attempt.has_ended_well:
            return None
        failure = (run.get("failure") or {}) if is_last else {}
        codes = [each["exit_code"] for each in attempt.members if each.get("exit_code")]
        exit_code = run["exit_code"] if is_last else min(codes, default=None)
        cause, brief = failure.get("cause"), failure.get("brief", "")
        brief = "it stopped reporting" if is_last and run["state"] == RunState.LOST else brief
        if cause and (cause != CauseName.CRASH or len(attempt.hosts) == 1):
            return Ending(cause, brief, (), exit_code)
        # Only the whole finding says which host failed first, or what ended an earlier attempt.
        failed = Run(run["_id"], run["job"], attempt=attempt.number, state=RunState.FAILED)
        finding = (await self.detector.failures.added_to(Diagnosis(), failed)).findings[0]
        return Ending(str(finding.cause), brief, finding.hosts, exit_code)


def activity_in(stored: Document) -> dict[str, Activity]:
    return {each["host"]: Activity.load(each) for each in stored.get("activity", ())}


def _stored_spell(name: str, spell: Spell) -> tuple[object, ...]:
    words = (text[:_MOST_SUMMARY] for text in (spell.summary, spell.advice))
    return name, int(spell.cause), spell.start, spell.end, spell.share, *words
