"""Runs a command as a tracked job. Whatever happens to the services, the command is unaffected."""

import gc
import os
import signal
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import trimtab
from trimtab._probe import channel
from trimtab._shared import identity, linux
from trimtab._shared.switches import AUTO_TRACE_VARIABLE
from trimtab_cli.launch.command import HANDLED_SIGNALS, Command

PROBE_FOLDER = str(Path(trimtab.__file__).with_name("_autoload"))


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
    # Collections would be a fifth of the time that the command waits for these imports.
    gc.disable()
    from trimtab_cli.launch.reporting import Reporting

    gc.freeze()
    gc.enable()
    has_peers = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    run_id = identity.find_run_id(spec.job, os.environ, has_peers=has_peers, command=spec.command)
    # Blocked before any thread starts, so that only `sigwaitinfo` ever sees them.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED_SIGNALS)
    linux.adopt_orphans()
    # Not the member's id, which is as good as a password, since any user can list these names.
    uplink_name = uuid.uuid4().hex
    reporting = Reporting(spec, member_id, run_id, started_ns, channel.listen(uplink_name))
    job, run_id = reporting.join()
    environment = {
        **os.environ,
        identity.JOB_VARIABLE: job,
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
    command = Command(spec.command, environment, spec.memory_bytes, mask)
    reporting.start(command)
    command.wait()
    reporting.finish(command)
    return Ending(command.exit_code, command.interrupted)
