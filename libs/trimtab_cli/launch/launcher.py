"""Runs a command as a tracked job. Whatever happens to the services, the command is unaffected."""

import os
import signal
import threading
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import trimtab
from trimtab.probe import channel
from trimtab.probe.placement import rank_from_variables
from trimtab_cli.launch.command import HANDLED_SIGNALS, TERMINATING_SIGNALS, Command
from trimtab_cli.notices import tell
from trimtab_core import identity, linux
from trimtab_core.switches import AUTO_TRACE_VARIABLE

PROBE_FOLDER = str(Path(trimtab.__file__).with_name("_autoload"))
# How long the record of the command's end may take, and how long once we have been asked to end.
_PATIENCE_SECONDS = 12.0
_SHORT_PATIENCE_SECONDS = 3.0


@dataclass(frozen=True)
class Launch:
    job: str
    command: Sequence[str]
    role: str = ""
    labels: Sequence[str] = ()
    # These two are recorded as the request.
    cpu_cores: float = 0
    memory_bytes: int = 0
    # Past this the job is killed. Only the user sets it.
    memory_limit_bytes: int = 0
    probe: bool = True
    auto_trace: bool = True
    verdict: bool = True


@dataclass(frozen=True)
class Ending:
    # As a shell reports it.
    exit_code: int
    interrupted: bool


def launch(spec: Launch) -> Ending:
    """For the main thread of a process that has no other children."""
    started_ns, member_id = time.perf_counter_ns(), str(uuid.uuid4())
    rank, _ = rank_from_variables(os.environ)
    run_id = identity.find_run_id(
        spec.job,
        os.environ,
        has_peers="RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1",
        part=f"{spec.role} {rank}",
        command=spec.command,
    )
    restarts = identity.find_restarts(os.environ)
    # Blocked before any thread starts, so that only `sigwaitinfo` ever sees them.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED_SIGNALS)
    linux.adopt_orphans()
    # Not the member's id, which is as good as a password, since any user can list these names.
    uplink_name = uuid.uuid4().hex
    listener = channel.listen(uplink_name)
    environment = {
        **os.environ,
        identity.JOB_VARIABLE: spec.job,
        identity.RUN_VARIABLE: run_id,
        identity.ROLE_VARIABLE: spec.role,
        identity.LAUNCHER_VARIABLE: member_id,
        channel.UPLINK_VARIABLE: uplink_name,
    }
    # Or the ranks of a job that a rank launches would be taken for its helpers.
    environment.pop(identity.JOINED_VARIABLE, None)
    if not spec.auto_trace:
        environment[AUTO_TRACE_VARIABLE] = "off"
    if spec.probe:
        folders = [PROBE_FOLDER, os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    command = Command(spec.command, environment, spec.memory_limit_bytes, mask)
    has_ended = threading.Event()

    def report() -> None:
        # Loaded while the command starts, which need not wait for gRPC or for the collector.
        from trimtab_cli.launch.reporting import Reporting

        Reporting(spec, command, member_id, run_id, restarts, started_ns).run(listener, has_ended)

    reporting = threading.Thread(target=report, daemon=True)
    reporting.start()
    command.wait()
    has_ended.set()
    if not _ends_in_time(reporting, is_hurried=command.was_asked_to_end):
        tell("the end of this run was not recorded: the collector did not answer")
    return Ending(command.exit_code, command.interrupted)


def _ends_in_time(thread: threading.Thread, *, is_hurried: bool) -> bool:
    give_up_at = time.monotonic() + _PATIENCE_SECONDS
    while thread.is_alive() and (now := time.monotonic()) < give_up_at:
        if is_hurried or signal.sigpending() & TERMINATING_SIGNALS:
            give_up_at = min(give_up_at, now + _SHORT_PATIENCE_SECONDS)
        thread.join(0.1)
    return not thread.is_alive()
