"""Puts what ended a run in front of its diagnosis."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from trimtab_analysis.ending import Ending
from trimtab_analysis.post_mortem import explain
from trimtab_collector.diagnosis.store import DiagnosisStore, key_of
from trimtab_collector.jobs.members import Members, Membership
from trimtab_collector.jobs.post_mortems import PostMortems
from trimtab_collector.jobs.summary import MemberKind, not_replaced
from trimtab_core.states import CauseName, DiagnosisState, RunState, Trigger
from trimtab_protos.trimtab.collector import v1 as api
from trimtab_runtime.access.tokens import Tokens

log = logging.getLogger(__name__)

_FAILED = (RunState.FAILED, RunState.OOM_KILLED)
# A launcher whose ranks were only victims waits this long for the culprit's launcher to leave.
_WAIT_FOR_PEERS_SECONDS = 4.0
_POLL_SECONDS = 0.25
# The last report may come a pause before the limit, and Slurm may act a minute after it.
_SILENT_AT_THE_LIMIT_SECONDS = (-35, 90)
_MEND_THE_LEAK = "Its memory kept growing, so more would only delay this. Mend the growth below."


@dataclass(frozen=True)
class Failures:
    post_mortems: PostMortems
    members: Members
    states: DiagnosisStore
    tokens: Tokens

    async def in_brief(self, run: api.Run, members: Sequence[api.Member]) -> api.Failure:
        """For a run that has just ended, and not well."""
        ending = await self._ending(run, members)
        if run.state == RunState.LOST:
            # This is judged only now, since a token may also be revoked long after a real loss.
            used = await self.members.tokens_of_the_lost(run.id, run.attempt)
            is_refused = any(map(self.tokens.is_refused, used))
            ending = dataclasses.replace(ending, is_token_refused=is_refused)
        try:
            failure = explain(ending).failure
        except Exception:  # A fault of ours must not keep the run from ending.
            log.exception("cannot say what ended %s", run.job)
            return api.Failure(CauseName.CRASH)
        if failure.cause != CauseName.OUT_OF_MEMORY and await self._had_hung(run, ending):
            return api.Failure(CauseName.HANG, "hang")
        return failure

    async def wait_for_peers(self, member: Membership) -> None:
        give_up_at = time.monotonic() + _WAIT_FOR_PEERS_SECONDS
        while time.monotonic() < give_up_at:
            members = await self.members.of_attempt(member.run_id, member.attempt)
            ending = await self._ending(api.Run(member.run_id, attempt=member.attempt), members)
            if ending.first or ending.stop or not (ending.victims and ending.is_incomplete):
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def added_to(
        self, answer: api.Diagnosis, run: api.Run, *, has_failed: bool = False
    ) -> api.Diagnosis:
        """`has_failed` is for a launcher that knows so before its run's other members do."""
        if run.state in (RunState.SUCCEEDED, RunState.SUSPENDED):
            return answer
        if run.state == RunState.RUNNING and not has_failed:
            # A cluster may replace a pod that fails. Elsewhere one owner's failure is the run's.
            owners = await self.members.of_attempt(run.id, run.attempt, owners_only=True)
            if run.owner or not any(each.state in _FAILED for each in owners):
                return answer
        ending = await self._ending(run, await self.members.of_attempt(run.id, run.attempt))
        finding, rest = explain(ending).finding, answer.findings
        hangs = [each for each in rest if each.cause == CauseName.HANG]
        rest = [each for each in rest if each.cause != CauseName.HANG]
        if finding.cause == CauseName.OUT_OF_MEMORY:
            if any(each.cause == CauseName.MEMORY_GROWTH for each in rest):
                finding.advice = _MEND_THE_LEAK
        elif hangs and await self._had_hung(run, ending):
            then = f"Then the run ended. {finding.summary}"
            finding = dataclasses.replace(hangs[0], evidence=[*hangs[0].evidence, then])
        answer.findings, answer.state = [finding, *rest], DiagnosisState.ENDED
        return answer

    async def _had_hung(self, run: api.Run, ending: Ending) -> bool:
        """Whether the job was hanging before anything failed, so that its end only followed."""
        state = await self.states.get(key_of(run.id, run.attempt))
        return ending.may_follow_a_hang and any(
            each.trigger == Trigger.HANG
            and each.state in (DiagnosisState.SLOW, DiagnosisState.ENDED)
            and _ns(each.noticed_at) <= ending.time_ns
            for each in (state.diagnoses() if state else ())
        )

    async def _ending(self, run: api.Run, members: Sequence[api.Member]) -> Ending:
        reports, reporters = await self.post_mortems.of_attempt(run.id, run.attempt)
        owners = not_replaced([m for m in members if m.owner and m.kind != MemberKind.CONTROLLER])
        pods = {m.site.pod_uid for m in members if m.id in reporters and m.site and not m.kind}
        silent = [
            each
            for each in owners or members
            if each.state in _FAILED
            and each.id not in reporters
            and (each.id not in pods or each.state == RunState.OOM_KILLED)
        ]
        ran_out = any(each.state == RunState.OOM_KILLED for each in silent)
        reports += [_from_member(each, is_stopped=ran_out) for each in silent]
        lost = [each for each in owners or members if each.state == RunState.LOST]
        if lost and not any(each.stop for each in reports):
            reports += _at_the_time_limit(run, max(_ns(each.seen_at) for each in lost))
        hosts = {each.host for each in lost}
        ranks = {each.rank for each in members if each.host in hosts and each.rank is not None}
        return Ending(
            reports,
            is_incomplete=any(each.state == RunState.RUNNING for each in owners),
            has_output=await self.post_mortems.has_output(run.id, run.attempt),
            steps=max((each.counters.steps for each in members if each.counters), default=0),
            gpu_peak_bytes=max(
                (m.usage.gpu_memory_peak_bytes for m in members if m.usage), default=0
            ),
            lost_hosts=sorted(filter(None, hosts)),
            lost_ranks=list(ranks) if len(ranks) == 1 else [],
            lost_ns=min((_ns(each.seen_at) for each in lost), default=0),
            is_token_refused=bool(run.failure and run.failure.cause == CauseName.TOKEN_REFUSED),
        )


def _at_the_time_limit(run: api.Run, silent_ns: int) -> list[api.PostMortem]:
    """Slurm kills what a batch script has started as soon as the script ends, with no warning."""
    if run.allocation is None or run.allocation.ends_at is None:
        return []
    early, late = _SILENT_AT_THE_LIMIT_SECONDS
    if not early <= (silent_ns - _ns(run.allocation.ends_at)) / 1e9 <= late:
        return []
    return [api.PostMortem(stop=api.Stop(time_ns=silent_ns, sender="Slurm", timed_out=True))]


def _from_member(member: api.Member, *, is_stopped: bool) -> api.PostMortem:
    """All that is known of a pod, or of a program that leaves with only its status."""
    ran_out = member.state == RunState.OOM_KILLED or member.oom_killed
    # A pod that has no status was ended along with its job.
    is_stopped |= member.exit_code is None
    death = api.Death(
        part=api.DeathPart.STOPPED if is_stopped and not ran_out else api.DeathPart.FAULT,
        rank=member.rank,
        time_ns=_ns(member.seen_at),
        exit_code=member.exit_code,
        oom_killed=ran_out,
        host=member.host,
    )
    peak = member.usage.memory_peak_bytes if member.usage else 0
    return api.PostMortem([death], host_memory=api.MemoryAtEnd(peak_bytes=peak))


def _ns(moment: datetime | None) -> int:
    return round(moment.timestamp() * 1e9) if moment else 0
