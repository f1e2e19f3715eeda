"""Keeps the memory growth that launchers report, as one diagnosis for each attempt of a run."""

import dataclasses
import uuid
from datetime import UTC, datetime, timedelta

from trimtab_analysis.causes.memory_growth import findings
from trimtab_collector.jobs.catalog import Catalog
from trimtab_collector.jobs.members import Membership
from trimtab_collector.jobs.validation import check_range
from trimtab_core.states import NOT_SLOWDOWNS, DiagnosisState, RunState, Trigger
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector.v1 import Diagnosis, MemoryReport, Run
from trimtab_runtime.events import Event
from trimtab_runtime.store import Document, Edit, Index, Store

_MAX_REPORT_BYTES = 2**15
_MAX_LAUNCHERS = 256
_MAX_FIGURE = 2**62
_RUN_FIELDS = dict.fromkeys(("state", "attempt", "ended_at"), 1)


class Growths:
    """A job whose memory is steady sends nothing for this, and has no document."""

    def __init__(self, store: Store, catalog: Catalog, retention: timedelta) -> None:
        self._catalog = catalog
        self._growths = store.collection(
            "growths",
            indexes=[
                Index([("job", 1)]),
                Index([("run_id", 1)]),
                Index([("changed_at", 1)], expire_seconds=retention.total_seconds()),
            ],
            has_outbox=True,
        )

    async def record(self, member: Membership, report: native.ReportRequest) -> Diagnosis | None:
        """Returns the diagnosis if the report has changed whether its own sender has growth."""
        _check(report.memory)
        run = await self._catalog.get_run(member.run_id)
        is_news = False

        async def decide(stored: Document | None) -> Edit | None:
            nonlocal is_news
            known = stored["launchers"] if stored else []
            others = [each for each in known if each["id"] != member.member_id]
            is_news = bool(report.memory.growths) == (others == known)
            if not (report.memory.growths or is_news) or len(others) >= _MAX_LAUNCHERS:
                return None
            own = {"id": member.member_id, "host": member.host}
            own_report = [own | {"report": report.memory.SerializeToString()}]
            launchers = others + own_report * bool(report.memory.growths)
            before = Diagnosis.parse(stored["diagnosis"]) if stored and known else None
            after = _revised(before or _opened(run, member.attempt), launchers)
            if not launchers:
                owed = ["job.recovered"]
            elif before is None:
                owed = ["job.degraded", "job.diagnosed"]
            else:
                owed = ["job.diagnosed"] * (len(after.findings) > len(before.findings))
            fields: Document = {"job": member.job, "run_id": member.run_id, "launchers": launchers}
            fields |= {"diagnosis": bytes(after), "changed_at": datetime.now(UTC)}
            return Edit(fields, [Event.new(kind, member.job, after) for kind in owed])

        stored = await self._growths.edit(f"{member.run_id}/{member.attempt}", decide)
        return Diagnosis.parse(stored["diagnosis"]) if stored and is_news else None

    async def added_to(self, answer: Diagnosis, run: Run) -> Diagnosis:
        """Puts the run's growth after whatever has stopped it, and before its slowdowns."""
        stored = await self._growths.find_one({"_id": f"{run.id}/{run.attempt}"})
        if stored is None or not stored["launchers"]:
            return answer
        growth = _as_of(run, stored)
        stops = [each for each in answer.findings if each.cause in NOT_SLOWDOWNS]
        slowdowns = [each for each in answer.findings if each.cause not in NOT_SLOWDOWNS]
        if not answer.findings:
            taken = ("id", "trigger", "state", "first_step", "last_step", "noticed_at")
            answer = dataclasses.replace(answer, **{name: getattr(growth, name) for name in taken})
        return dataclasses.replace(answer, findings=[*stops, *growth.findings, *slowdowns])

    async def newest(
        self, *, job: str, run_id: str, open_only: bool, limit: int, within: Document | None = None
    ) -> list[Diagnosis]:
        query = {name: value for name, value in (("job", job), ("run_id", run_id)) if value}
        found = await self._growths.find(
            query | (within or {}), sort=[("changed_at", -1)], limit=limit
        )
        runs = await self._catalog.runs.find(
            {"_id": {"$in": [each["run_id"] for each in found]}}, fields=_RUN_FIELDS
        )
        by_id = {each["_id"]: Run(**{name: each[name] for name in _RUN_FIELDS}) for each in runs}
        diagnoses = [
            _as_of(by_id[each["run_id"]], each) for each in found if each["run_id"] in by_id
        ]
        return [each for each in diagnoses if not open_only or each.state == DiagnosisState.SLOW]

    async def delete(self, job: str) -> None:
        await self._growths.delete({"job": job})


def _check(report: native.MemoryReport) -> None:
    check_range(report.ByteSize(), "memory's size", _MAX_REPORT_BYTES)
    for growth in report.growths:
        for field, value in growth.ListFields():
            if isinstance(value, int | float):
                check_range(value, f"memory.growths.{field.name}", _MAX_FIGURE)


def _opened(run: Run, attempt: int) -> Diagnosis:
    now = datetime.now(UTC)
    about = (run.job, run.job_uid, run.id, attempt)
    return Diagnosis(str(uuid.uuid4()), *about, Trigger.MEMORY, noticed_at=now, diagnosed_at=now)


def _revised(before: Diagnosis, launchers: list[Document], *, is_running: bool = True) -> Diagnosis:
    """With no launchers left, the growth has levelled off and its findings are withdrawn."""
    after = dataclasses.replace(before, revision=before.revision + 1)
    by_host = [
        (each["host"], growth)
        for each in launchers
        for growth in MemoryReport.parse(each["report"]).growths
    ]
    after.findings = findings(by_host, is_running=is_running)
    if not launchers:
        after.state, after.ended_at = DiagnosisState.RECOVERED, datetime.now(UTC)
        after.notes = ["Memory has levelled off, so its growth was no leak."]
        return after
    after.state = DiagnosisState.SLOW if is_running else DiagnosisState.ENDED
    after.first_step = min(growth.first_step for _, growth in by_host)
    if not is_running:
        after.last_step = max(growth.last_step for _, growth in by_host)
    return after


def _as_of(run: Run, stored: Document) -> Diagnosis:
    """The stored diagnosis, closed if its attempt has ended since."""
    diagnosis = Diagnosis.parse(stored["diagnosis"])
    is_running = run.state == RunState.RUNNING and run.attempt == diagnosis.attempt
    if is_running or not stored["launchers"]:
        return diagnosis
    closed = _revised(diagnosis, stored["launchers"], is_running=False)
    return dataclasses.replace(closed, ended_at=run.ended_at)
