"""Runs a command as a tracked job. Whatever happens to the services, the command is unaffected."""

import os
import signal
import threading
import time
import uuid

from trimtab.probe import channel, ptracer
from trimtab.probe.placement import rank_from_variables
from trimtab_cli.launch.command import HANDLED_SIGNALS, TERMINATING_SIGNALS, Command
from trimtab_cli.launch.post_mortem.evidence import Evidence
from trimtab_cli.launch.pythons import PROBE_FOLDER
from trimtab_cli.launch.spec import Launch
from trimtab_cli.notices import tell
from trimtab_core import identity, linux, slurm
from trimtab_core.switches import AUTO_TRACE_VARIABLE

# How long the record of the command's end may take, and how long once we have been asked to end.
_PATIENCE_SECONDS = 12.0
_SHORT_PATIENCE_SECONDS = 3.0


def launch(spec: Launch) -> Command:
    """Returns the ended command. For the main thread of a process that has no other children."""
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
    evidence = Evidence()
    linux.adopt_orphans()
    # Not the member's id, which is as good as a password, since any user can list these names.
    uplink_name = uuid.uuid4().hex
    listener = channel.listen(uplink_name)
    environment = {
        **os.environ,
        **evidence.variables,
        identity.JOB_VARIABLE: spec.job,
        identity.RUN_VARIABLE: run_id,
        identity.ROLE_VARIABLE: spec.role,
        identity.LAUNCHER_VARIABLE: member_id,
        identity.LAUNCHER_PROCESS_VARIABLE: identity.process_key(os.getpid()),
        channel.UPLINK_VARIABLE: uplink_name,
    }
    # If a rank launches a job, that job's ranks must not be taken for the rank's helpers.
    environment.pop(identity.JOINED_VARIABLE, None)
    if not spec.auto_trace:
        environment[AUTO_TRACE_VARIABLE] = "off"
    if spec.settings:
        from trimtab.settings import environment_for

        environment |= environment_for(spec.settings, environment)
    if spec.probe:
        folders = [PROBE_FOLDER, os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        environment |= ptracer.variables_for_job()
    command = Command(spec, environment, mask, evidence.stream.redirections)
    evidence.start()
    has_ended = threading.Event()

    def report() -> None:
        # Loaded while the command starts, which need not wait for gRPC or for the collector.
        from trimtab_cli.launch.reporting import Reporting

        Reporting(spec, command, evidence, member_id, run_id, restarts, started_ns).run(
            listener, has_ended
        )

    reporting = threading.Thread(target=report, daemon=True)
    reporting.start()
    command.wait()
    evidence.close(command.exit_code)
    has_ended.set()
    # Slurm gives a job half a minute to end, and we have yet to ask it why.
    is_hurried = command.was_asked_to_end and not slurm.is_on_a_node(os.environ)
    if not _ends_in_time(reporting, is_hurried=is_hurried):
        tell("the end of this run was not recorded: the collector did not answer")
    return command


def _ends_in_time(thread: threading.Thread, *, is_hurried: bool) -> bool:
    give_up_at = time.monotonic() + _PATIENCE_SECONDS
    while thread.is_alive() and (now := time.monotonic()) < give_up_at:
        if is_hurried or signal.sigpending() & TERMINATING_SIGNALS:
            give_up_at = min(give_up_at, now + _SHORT_PATIENCE_SECONDS)
        thread.join(0.1)
    return not thread.is_alive()
