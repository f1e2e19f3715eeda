"""Runs one trial: starts the job behind its guard, listens to it, and ends all of its processes."""

import dataclasses
import importlib
import json
import os
import selectors
import signal
import socket
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from trimtab import settings
from trimtab.probe import channel
from trimtab.trial import trackers
from trimtab_cli.launch.pythons import PROBE_FOLDER, Pythons, why_unprobed
from trimtab_cli.trial import measure
from trimtab_cli.trial.guard import NOT_GUARDED, Guard, scratch_folder
from trimtab_cli.trial.plan import Ending, TrialPlan, TrialResult
from trimtab_cli.trial.reports import Reports
from trimtab_cli.trial.result import Run, result_of
from trimtab_core import identity, linux, proc
from trimtab_core.errors import TrimtabError
from trimtab_core.switches import AUTO_TRACE_VARIABLE
from trimtab_core.trials import MEASURED_VARIABLE
from trimtab_core.usage.gpus import read_gpus
from trimtab_core.usage.tree import ProcessTree

_KEPT_OUTPUT_BYTES = 2**16
# The supervisor shares the job's cores, so it looks this often, and spends this share at most.
_LOOK_SECONDS = 0.1
_LOOKING_SHARE = 0.02


def supervise(plan: TrialPlan, on_output: Callable[[bytes], object]) -> TrialResult:
    """For the only thread of a process that has no other children."""
    linux.adopt_orphans()
    with scratch_folder() as scratch:
        supervisor = _Supervisor(plan, Guard(scratch, plan.command, plan.cache_folder), on_output)
        try:
            supervisor.watch()
        finally:
            # A second request to end must not leave the job running, or its files lying about.
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
            _kill_descendants()
        return supervisor.result()


class _Supervisor:
    def __init__(self, plan: TrialPlan, guard: Guard, on_output: Callable[[bytes], object]) -> None:
        self._plan, self._guard, self._on_output = plan, guard, on_output
        self._run = Run(started_at=time.monotonic())
        self._reports = Reports(keeps_profiles=plan.diagnose)
        self._tree = ProcessTree(os.getpid(), include_root=False)
        self._pythons = Pythons(plan.command)
        self._selector = selectors.DefaultSelector()
        self._output = bytearray()
        self._paths = os.fsencode(guard.copy), os.fsencode(Path.cwd())

    def watch(self) -> None:
        name = uuid.uuid4().hex
        listener, (reading, writing) = channel.listen(name), os.pipe()
        environment = self._environment(name)
        until_exec, closed_by_exec = os.pipe()
        if not (job := os.fork()):
            self._become_the_job(environment, writing)
        os.close(writing)
        os.close(closed_by_exec)
        self._selector.register(listener, selectors.EVENT_READ, self._accept)
        self._selector.register(reading, selectors.EVENT_READ, self._read_output)
        # These load while the job starts, since later they would take a core from it.
        importlib.import_module("scipy.special")
        if self._plan.diagnose:
            importlib.import_module("trimtab.uplink.profile")
        # Until then the child is a copy of this Python, and would be taken for the job.
        os.read(until_exec, 1)
        look_at = 0.0
        while self._run.ending is None:
            self._serve(max(0, look_at - time.monotonic()))
            if self._reports.leader.is_still:
                look_at = 0.0
            if time.monotonic() >= look_at:
                began = time.thread_time()
                self._run.ending = self._look(job)
                pause = max(_LOOK_SECONDS, (time.thread_time() - began) / _LOOKING_SHARE)
                look_at = time.monotonic() + min(pause, 1.0)

    def result(self) -> TrialResult:
        while self._serve(0):
            pass
        run = dataclasses.replace(
            self._run,
            output=self._as_the_user_knows(bytes(self._output)).decode(errors="replace"),
            why_no_steps=self._run.why_no_steps or " ".join(self._pythons.why_no_steps()),
            is_in_a_copy=self._guard.is_a_copy,
            held_back_files=self._guard.held_back_files(),
        )
        return result_of(self._plan, run, self._reports)

    def _environment(self, socket_name: str) -> dict[str, str]:
        plan, present = self._plan, dict(os.environ)
        for name in ("TRIMTAB_DISABLED", identity.JOINED_VARIABLE):
            present.pop(name, None)
        measured = {
            "socket": socket_name,
            "steps": plan.stop.steps,
            "folder": str(self._guard.folder),
            "is_guarded": plan.guard_files,
        }
        return {
            **present,
            **settings.environment_for(plan.settings, present),
            **trackers.VARIABLES,
            "MLFLOW_TRACKING_URI": (self._guard.folder / "mlflow").as_uri(),
            **self._guard.variables(),
            MEASURED_VARIABLE: json.dumps(measured),
            # The probe takes this process for its launcher, and so asks for no service.
            identity.JOB_VARIABLE: "trial",
            identity.RUN_VARIABLE: socket_name,
            identity.LAUNCHER_VARIABLE: socket_name,
            channel.UPLINK_VARIABLE: socket_name,
            AUTO_TRACE_VARIABLE: "off",
            "PYTHONPATH": os.pathsep.join(filter(None, [PROBE_FOLDER, present.get("PYTHONPATH")])),
        }

    def _become_the_job(self, environment: dict[str, str], output: int) -> NoReturn:
        command = self._plan.command
        try:
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(output, 1)
            os.dup2(output, 2)
            if self._plan.guard_files:
                command = self._guard.enter(environment)
            linux.signal_when_parent_ends(signal.SIGKILL)
            # Python ignores this signal, and a shell's pipelines count on it.
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            os.execvpe(command[0], list(command), environment)
        except TrimtabError as error:
            print(error, file=sys.stderr, flush=True)
        except BaseException as error:
            reason = getattr(error, "strerror", None) or repr(error)
            print(f"cannot run {command[0]}: {reason}", file=sys.stderr, flush=True)
        finally:
            os._exit(NOT_GUARDED)

    def _look(self, job: int) -> Ending | None:
        run, rule, leader = self._run, self._plan.stop, self._reports.leader
        reading = self._tree.read()
        run.peak_memory_bytes = max(run.peak_memory_bytes, reading.memory_bytes)
        on_gpus = max((gpu.memory_bytes for gpu in read_gpus(self._tree.pids)), default=0)
        run.peak_gpu_memory_bytes = max(run.peak_gpu_memory_bytes, on_gpus)
        if 0 < self._plan.memory_limit_bytes < reading.certain_memory_bytes:
            return Ending.OUT_OF_MEMORY
        if leader.is_still or measure.is_enough(rule, leader.steps, leader.rhythm):
            return Ending.STOPPED
        if (status := _reap(job)) is not None:
            run.exit_code = status if status >= 0 else 128 - status
            if self._tree.ran_out_of_memory(run.exit_code):
                return Ending.OUT_OF_MEMORY
            return Ending.FAILED if status else Ending.FINISHED
        if not leader.steps:
            self._pythons.look(self._tree.pids)
            # Such a job could be neither measured nor kept from its trackers.
            if reason := why_unprobed(self._tree.pids):
                run.why_no_steps = reason
                return Ending.STOPPED
        is_late = 0 < rule.timeout_seconds < time.monotonic() - run.started_at
        return Ending.TIMED_OUT if is_late else None

    def _serve(self, seconds: float) -> bool:
        ready = self._selector.select(seconds)
        for key, _ in ready:
            key.data(key.fileobj)
        return bool(ready)

    def _accept(self, listener: socket.socket) -> None:
        peer, received = listener.accept()[0], bytearray()
        notes: dict[str, Any] = {}

        def read(_: object) -> None:
            piece = b""
            with suppress(ConnectionError):
                piece = peer.recv(2**18)
            if not piece:
                self._selector.unregister(peer)
                peer.close()
            *lines, received[:] = (received + piece).split(b"\n")
            for line in lines:
                self._reports.take(self._as_the_user_knows(bytes(line)), notes)
                # A probe that leaves may wait for its uplink to hang up.
                if line.startswith(b'{"leave"'):
                    with suppress(OSError):
                        peer.shutdown(socket.SHUT_WR)

        if channel.is_trusted(peer):
            self._selector.register(peer, selectors.EVENT_READ, read)

    def _read_output(self, pipe: int) -> None:
        if not (piece := os.read(pipe, 2**16)):
            self._selector.unregister(pipe)
        self._output += piece
        del self._output[:-_KEPT_OUTPUT_BYTES]
        self._on_output(piece)

    def _as_the_user_knows(self, text: bytes) -> bytes:
        """Paths in a copy of the working directory become those of the real one."""
        return text.replace(*self._paths)


def _reap(job: int) -> int | None:
    """Reaps adopted orphans too. Returns the job's status once it has one."""
    status = None
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            status = os.waitstatus_to_exitcode(ended[1]) if ended[0] == job else status
    return status


def _kill_descendants() -> None:
    """SIGKILL gives no handler the chance to save. Parents go first, and restart no rank."""
    with suppress(ChildProcessError):
        while True:
            for pid in proc.descendants(os.getpid()):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            os.wait()
