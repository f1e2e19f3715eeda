"""Runs a command as a tracked job. Whatever happens to the services, the command is unaffected."""

import asyncio
import os
import signal
import socket
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from trimtab._shared import identity, linux
from trimtab._shared.reporter import Reporter, recordable_command
from trimtab.errors import TrimtabError
from trimtab_cli.launch.command import HANDLED_SIGNALS, Command
from trimtab_cli.output import complain, note
from trimtab_protos.trimtab.collector.v1 import JoinRequest, Member, Resources

_REPORT_SECONDS = 1.0
_JOIN_SECONDS = 2.0
_LEAVE_SECONDS = 10.0


@dataclass(frozen=True)
class Launch:
    job: str
    command: Sequence[str]
    role: str = ""
    labels: Sequence[str] = ()
    # Recorded as the request.
    cpu_cores: float = 0
    # Recorded as the request, and enforced.
    memory_bytes: int = 0
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Ending:
    # As a shell reports it.
    exit_code: int
    interrupted: bool


def launch(spec: Launch) -> Ending:
    """For the main thread of a process that has no other children."""
    member = Member(
        id=str(uuid.uuid4()),
        owner=True,
        role=spec.role,
        host=socket.gethostname(),
        pid=os.getpid(),
        requested=Resources(spec.cpu_cores, spec.memory_bytes),
    )
    has_peers = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    request = JoinRequest(
        job=spec.job,
        run_id=identity.find_run_id(
            spec.job, os.environ, has_peers=has_peers, command=spec.command
        ),
        member=member,
        command=recordable_command(spec.command),
        restarts=identity.find_restarts(os.environ),
        labels=list(spec.labels),
    )
    # Blocked before any thread starts, so that only `sigwaitinfo` ever sees them.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED_SIGNALS)
    linux.adopt_orphans()
    reporter = Reporter(request, lambda report: command.meter.fill(report), time.perf_counter_ns())
    reporting = _Reporting(reporter)
    reporting.join()
    if reporter.job != spec.job:
        note(f"this pod belongs to the Kubernetes job {reporter.job}, and is recorded under it")
    environment = {
        **os.environ,
        **spec.environment,
        identity.JOB_VARIABLE: reporter.job,
        identity.RUN_VARIABLE: reporter.run_id,
        identity.ROLE_VARIABLE: spec.role,
        identity.LAUNCHER_VARIABLE: member.id,
    }
    command = Command(spec.command, environment, spec.memory_bytes, mask)
    reporting.start()
    command.wait()
    reporting.finish(command.exit_code, command.oom_killed)
    return Ending(command.exit_code, command.interrupted)


class _Reporting:
    """Reports from a thread, so that a slow collector delays no signal and no reading."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def join(self) -> None:
        """Try before the command starts, so that the job can be switched from its first step."""
        try:
            self._loop.run_until_complete(asyncio.wait_for(self._reporter.join(), _JOIN_SECONDS))
        except (TrimtabError, TimeoutError) as error:
            reason = str(error) or "the collector is slow to answer"
            note(f"{reason}. The command runs anyway, and is recorded if that changes.")

    def start(self) -> None:
        self._reports = self._loop.create_task(self._report_forever())
        self._thread.start()

    def finish(self, exit_code: int, oom_killed: bool) -> None:
        async def leave() -> None:
            self._reports.cancel()
            await asyncio.wait([self._reports])
            seconds = _LEAVE_SECONDS if self._reporter.joined else _JOIN_SECONDS
            try:
                await self._reporter.leave(exit_code, oom_killed=oom_killed, seconds=seconds)
            finally:
                self._reporter.link.close()

        try:
            asyncio.run_coroutine_threadsafe(leave(), self._loop).result()
        except TrimtabError as error:
            complain(f"the end of this run was not recorded: {error}")

    async def _report_forever(self) -> None:
        while not self._reporter.dismissed:
            await asyncio.sleep(_REPORT_SECONDS)
            with suppress(TrimtabError):
                await self._reporter.flush()
