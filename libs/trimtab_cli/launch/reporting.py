"""The launcher's talk with the services, for itself and for its ranks.

It runs in a thread, so that a slow collector delays no signal and no reading.
"""

import asyncio
import dataclasses
import os
import socket
import threading
import time
from contextlib import suppress

from trimtab.uplink.server import Uplink
from trimtab_cli.launch import scontrol
from trimtab_cli.launch.command import Command, Request
from trimtab_cli.launch.hangs.watch import HangWatch
from trimtab_cli.launch.holders import HolderRequests
from trimtab_cli.launch.post_mortem.evidence import Evidence
from trimtab_cli.launch.post_mortem.report import has_news, write_post_mortem
from trimtab_cli.launch.post_mortem.stops import Reason, ask_slurm, find_stop
from trimtab_cli.launch.pythons import Pythons
from trimtab_cli.launch.spec import Launch
from trimtab_cli.notices import for_more, tell
from trimtab_core import setup, slurm
from trimtab_core.allocation import set_time_limit
from trimtab_core.errors import TrimtabError
from trimtab_core.rpc.loop import Loop
from trimtab_core.rpc.reporter import Reporter
from trimtab_core.states import NOT_SLOWDOWNS, DiagnosisState, Trigger
from trimtab_core.switches import is_disabled
from trimtab_present import verdicts
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector.v1 import Diagnosis, Finding, JoinRequest, Member, Resources

# The collector may share the job's cores, so reports come less often as the job goes on.
_REPORT_SECONDS = (1.0, 6.0)
_ALARM_SECONDS = 5.0
_JOIN_SECONDS = 2.0
_LEAVE_SECONDS = 10.0
_FINDINGS_SHOWN = 3


class Reporting:
    def __init__(
        self,
        spec: Launch,
        command: Command,
        evidence: Evidence,
        member_id: str,
        run_id: str,
        restarts: int,
        started_ns: int,
    ) -> None:
        member = Member(
            id=member_id,
            owner=True,
            role=spec.role,
            pid=os.getpid(),
            requested=Resources(spec.cpu_cores, spec.memory_bytes),
        )
        request = JoinRequest(
            job=spec.job,
            run_id=run_id,
            member=member,
            command=list(spec.command),
            restarts=restarts,
            labels=list(spec.labels),
            setup=setup.of_launcher(spec.commit, spec.settings),
        )
        self._spec = spec
        self._command, self._evidence = command, evidence
        self._reporter = Reporter(request, self._fill, started_ns)
        granted = request.allocation
        if granted and not granted.time_limit_seconds and not slurm.number(os.environ, "PROCID"):
            job = scontrol.show_job(os.environ)
            times = (job.get("StartTime", ""), job.get("EndTime", ""))
            if all(map(str.isdecimal, times)):
                set_time_limit(granted, int(times[0]), int(times[1]))
        self._uplink = Uplink(self._reporter.link, started_ns, command.meter.growth)
        command.meter.growth.limit_bytes = spec.memory_limit_bytes
        self._pythons = Pythons(spec.command)
        self._holders = HolderRequests(evidence.processes, command.meter.growth)
        self._hangs = HangWatch(spec, command, evidence.processes, self._uplink.ranks)
        self._asked_at = time.monotonic()
        self._has_told = False
        # Why Slurm has sent SIGTERM, and the latest request about which it has been asked.
        self._reason: Reason | None = None
        self._asked_about: Request | None = None

    def run(self, listener: socket.socket, has_ended: threading.Event) -> None:
        """Report until the command has ended, then record its end and give the verdict."""
        Loop().run_until_complete(self._run(listener, has_ended))

    async def _run(self, listener: socket.socket, has_ended: threading.Event) -> None:
        await self._join()
        self._uplink.listen(listener)
        reports = asyncio.create_task(self._report_until(has_ended))
        looks = asyncio.create_task(self._hangs.run())
        await asyncio.to_thread(has_ended.wait)
        reports.cancel()
        looks.cancel()
        await asyncio.wait([reports, looks])
        await self._uplink.close()
        try:
            await self._leave()
        except TrimtabError as error:
            tell(f"the end of this run was not recorded: {error}")

    async def _join(self) -> None:
        reporter = self._reporter
        try:
            await asyncio.wait_for(reporter.join(), _JOIN_SECONDS)
        except (TrimtabError, TimeoutError) as error:
            reason = str(error) or "the collector is slow to answer"
            tell(f"{reason}. The command runs anyway, and is recorded if that changes.")
        if reporter.job != self._spec.job:
            tell(f"this pod belongs to the Kubernetes job {reporter.job}, and is recorded under it")

    async def _leave(self) -> None:
        command = self._command
        if not command.exit_code:
            self._hangs.hear(None)
        try:
            await self._ask_slurm()
            offset = self._reporter.clock_offset_ns
            self._reporter.post_mortem = write_post_mortem(
                self._spec, command, self._evidence, offset, self._reason
            )
        except Exception as error:  # A fault here must not cost the run its outcome.
            tell(f"cannot say how the job ended: {error!r}")
        has_failure = has_news(self._reporter.post_mortem)
        diagnosis = await self._reporter.leave(
            command.exit_code,
            oom_killed=command.oom_killed,
            wants_verdict=self._gives_verdict
            or (self._spec.verdict and (has_failure or command.meter.growth.has_growth())),
            seconds=_LEAVE_SECONDS if self._reporter.joined else _JOIN_SECONDS,
        )
        is_watching = self._spec.verdict and self._spec.probe and not is_disabled()
        has_failed = command.exit_code or (self._reason is not None and self._reason.is_final)
        if diagnosis is not None and has_failed:
            _tell_verdict(dataclasses.replace(diagnosis, findings=_failures(diagnosis)))
        elif diagnosis is not None:
            healthy = ["No slowdown found."] * (diagnosis.state == DiagnosisState.HEALTHY)
            _tell_verdict(diagnosis, *healthy, *diagnosis.notes, *verdicts.whole_run(diagnosis))
        elif self._uplink.lowest_rank is None and is_watching and not has_failed:
            tell(*self._pythons.why_no_steps())

    @property
    def _has_new_request(self) -> bool:
        requests = self._command.requests
        return bool(requests) and requests[-1] != self._asked_about

    async def _ask_slurm(self) -> None:
        if self._has_new_request:
            requests = list(self._command.requests)
            self._reason = await asyncio.to_thread(ask_slurm, requests, os.environ)
            self._asked_about = requests[-1]

    @property
    def _gives_verdict(self) -> bool:
        """Of a job's launchers, only the one that has rank 0 gives the verdict."""
        return self._spec.verdict and self._uplink.lowest_rank == 0

    def _fill(self, report: native.ReportRequest) -> bool:
        is_due = time.monotonic() - self._asked_at > _ALARM_SECONDS
        if self._gives_verdict and is_due and not self._has_told:
            report.wants_alarm, self._asked_at = True, time.monotonic()
        if self._uplink.lowest_rank is None:
            self._pythons.look(self._command.meter.pids)
            self._holders.look()
        self._hangs.fill(report)
        if self._reason is not None and self._reason.is_final:
            # If the command outlasts Slurm's patience, SIGKILL takes us with it.
            requests, now_ns = list(self._command.requests), time.perf_counter_ns()
            if stop := find_stop(requests, "", os.environ, now_ns, self._reason):
                stop.time_ns += self._reporter.clock_offset_ns
                report.stop.MergeFromString(bytes(stop))
        return self._command.meter.fill(report)

    async def _report_until(self, has_ended: threading.Event) -> None:
        seconds, longest = _REPORT_SECONDS
        while not (has_ended.is_set() or self._reporter.dismissed):
            await asyncio.sleep(min(seconds, self._reporter.report_seconds))
            if self._reporter.is_pausing and not (self._hangs.has_news or self._has_new_request):
                continue
            seconds = min(1.15 * seconds, longest)
            if not self._has_new_request:
                await self._reporter.back_off()
            await self._ask_slurm()
            with suppress(TrimtabError):
                await self._reporter.report()
                self._hear_alarm()
            growth, self._reporter.growth = self._reporter.growth, None
            if growth is not None and self._spec.verdict:
                _tell_verdict(growth, *growth.notes)

    def _hear_alarm(self) -> None:
        """Every hang is told, and only the first slowdown."""
        alarm, self._reporter.alarm = self._reporter.alarm, None
        is_hang = alarm is not None and alarm.trigger == Trigger.HANG
        self._hangs.hear(alarm if is_hang else None)
        if alarm is not None and not is_hang and self._gives_verdict and not self._has_told:
            self._has_told = True
            _tell_verdict(alarm)


def _failures(diagnosis: Diagnosis) -> list[Finding]:
    """Under a traceback, how the job could have run faster is beside the point."""
    return [each for each in diagnosis.findings if each.cause in NOT_SLOWDOWNS]


def _tell_verdict(diagnosis: Diagnosis, *further_lines: str) -> None:
    shown = diagnosis.findings[:_FINDINGS_SHOWN]
    findings = (" ".join(filter(None, (each.summary, verdicts.gain(each)))) for each in shown)
    invitations = dict.fromkeys(filter(None, map(verdicts.invitation, shown)))
    tell(*findings, *invitations, *further_lines, for_more(diagnosis.job))
