"""Trimtab's own API: advice, and the record of plans."""

import asyncio
import math

from trimtab_brain.advice.advisor import advise, tighter
from trimtab_brain.advice.history import command_digest, observe
from trimtab_brain.advice.names import recurring_name
from trimtab_brain.histories import Histories
from trimtab_brain.plans import Plans
from trimtab_core.errors import InvalidInputError, NotFoundError, TrimtabError
from trimtab_core.names import check_identifier, full_name
from trimtab_core.rpc.link import Link
from trimtab_protos.trimtab.brain import v1 as api
from trimtab_protos.trimtab.collector.v1 import JobsStub, ListRunsRequest
from trimtab_runtime.access import Access, allow, caller
from trimtab_runtime.store.listing import at_most

_MAX_ADVICE = 100
_LATEST_RUNS = 10
# Advice is given without the collector if need be, so the wait for it is short.
_COLLECTOR_SECONDS = 3.0


class AdvisorApi(api.AdvisorBase):
    def __init__(self, histories: Histories, plans: Plans, collector: Link, caps: api.Caps) -> None:
        self._histories = histories
        self._plans = plans
        self._collector = collector
        self._caps = caps

    @allow(Access.GUEST, "job")
    async def advise(self, message: api.AdviseRequest) -> api.Advice:
        job = full_name(message.job)
        caps = tighter(self._caps, _checked(message.caps or api.Caps()))
        command = command_digest(message.command)
        try:
            # Events take a moment, and the run that has just ended must count.
            with self._collector.call(JobsStub, timeout=_COLLECTOR_SECONDS) as jobs:
                latest = (await jobs.list_runs(ListRunsRequest(job, _LATEST_RUNS))).runs
        except NotFoundError as error:
            if advice := await self._advise_untracked(job, caps):
                return advice
            # The collector's own words may suggest the name of another team's job.
            why = (
                error if caller().reaches_all else f"no such job: {job}; `trimtab jobs` lists them"
            )
            raise NotFoundError(f"no history to advise from: {why}") from None
        except TrimtabError:
            history = await self._histories.get(job)
            advice = advise(job, history.runs_of(), caps, history.best, history.shortage, command)
            advice.reasons.append("The collector did not answer, so the last run may be missing.")
            return advice
        seen = [observation for run in latest if (observation := observe(run))]
        history = await self._histories.change(job, lambda known: known.with_runs(seen))
        runs = history.runs_of(latest[0].job_uid if latest else None)
        return advise(job, runs, caps, history.best, history.shortage, command)

    @allow(Access.VIEWER, scoped=True)
    async def list_advice(self, message: api.ListAdviceRequest) -> api.ListAdviceReply:
        page, token = await self._histories.by_waste(
            message.page_token, at_most(message.page_size, _MAX_ADVICE), caller().query("_id")
        )
        reply = api.ListAdviceReply(next_page_token=token)
        for job, history in page.items():
            reply.advice.append(advise(job, history.runs_of(), self._caps))
            for role in reply.advice[-1].roles:
                role.evidence = []
            # A page of long histories is slow enough to hold up reports.
            await asyncio.sleep(0)
        return reply

    @allow(Access.GUEST, scoped=True)
    async def list_plans(self, message: api.ListPlansRequest) -> api.ListPlansReply:
        run_id = check_identifier(message.run_id, "run_id")
        plans = await self._plans.latest(run_id, at_most(message.limit))
        return api.ListPlansReply([plan for plan in plans if caller().reaches(plan.job)])

    async def _advise_untracked(self, job: str, caps: api.Caps) -> api.Advice | None:
        """Advice for a job that only DLRover's reports or a search tell of."""
        for name in filter(caller().reaches, dict.fromkeys([job, recurring_name(*job.split("/"))])):
            history = await self._histories.get(name)
            # Runs that the collector once reported belong to a job that has just been deleted.
            runs = history.runs_of("")
            if runs or (history.best and not history.runs):
                return advise(name, runs, caps, history.best)
        return None


def _checked(caps: api.Caps) -> api.Caps:
    if caps.memory_bytes and caps.memory_bytes < 2**20:
        raise InvalidInputError("caps.memory_bytes: must be at least 1 MiB, or 0 for no cap")
    if not 0 <= caps.cpu_cores < math.inf:
        raise InvalidInputError("caps.cpu_cores: must be a positive number, or 0 for no cap")
    return caps
