"""Starts the command, passes signals on to it, and watches its process tree."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import time
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from trimtab_cli.launch.group_signals import GroupSignals
from trimtab_cli.launch.spec import Launch
from trimtab_cli.notices import tell
from trimtab_core import linux, proc, slurm
from trimtab_core.units import format_bytes
from trimtab_core.usage.meter import UsageMeter
from trimtab_core.usage.tree import ProcessTree

# The terminal sends the last two to the whole group, and expects each member to stop by itself.
HANDLED_SIGNALS = signal.valid_signals() - {
    signal.SIGKILL,
    signal.SIGSTOP,
    signal.SIGTTIN,
    signal.SIGTTOU,
}
TERMINATING_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
# The `si_code` of a signal that the kernel made, such as our timer's.
_SI_KERNEL = 0x80
# The time between readings doubles while the job's memory reaches no new height, so that a job in
# its stride is hardly disturbed. One that is near its limit is always read quickly.
_READ_SECONDS = (0.05, 1.0)
_READ_SECONDS_UNDER_A_LIMIT = 0.2
_NEAR_THE_LIMIT = 0.8
_NEW_HEIGHT = 1.02
# Reading the tree may take this share of one core; a large tree is read less often.
_READING_BUDGET = 0.01
_OOM_EXIT_CODE = 128 + signal.SIGKILL
_KEPT_REQUESTS = 16
# It signals a job's processes one by one, and has reached them all after this long.
SLURM_DAEMON = "slurmstepd"
_SLURM_ROUND_SECONDS = 0.25

# Our children from before the command. In a container's first process, the relay is one.
_bystanders: set[int] = set()


class Request(NamedTuple):
    """A signal that asked the launcher to end, or by which it ended the job."""

    signal: int
    time_ns: int
    # The name of the program that sent it. Empty for the terminal's, or if that is not known.
    sender: str
    # Why, if the launcher itself ended the job.
    reason: str = ""


class Command:
    """The command stays in our process group, so the terminal and job control work as ever.

    The caller has blocked `HANDLED_SIGNALS`, and `mask` is the mask from before that.
    """

    def __init__(
        self,
        spec: Launch,
        environment: Mapping[str, str],
        mask: Iterable[int],
        redirections: Mapping[str, Any] | None = None,
    ) -> None:
        self._limit = spec.memory_limit_bytes
        self._process: subprocess.Popen[bytes] | None = None
        self.meter = UsageMeter(
            ProcessTree(os.getpid(), include_root=False), time.perf_counter_ns()
        )
        self._pause, self._height = _READ_SECONDS[0], 0
        self._has_misread = False
        # The status as a shell reports it.
        self.exit_code = 0
        self.interrupted = self.oom_killed = self.was_asked_to_end = False
        # As `subprocess` gives it: negative after a signal.
        self.status = 0
        self.requests: deque[Request] = deque(maxlen=_KEPT_REQUESTS)
        # The largest of the processes, if they were killed for going over the limit.
        self.largest_pid: int | None = None
        self.start_error = ""

        def prepare_child() -> None:
            linux.signal_when_parent_ends(signal.SIGKILL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        def start(*words: str) -> "subprocess.Popen[bytes]":
            try:
                return subprocess.Popen(
                    words,
                    env=environment,
                    close_fds=False,
                    preexec_fn=prepare_child,
                    **(redirections or {}),
                )
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
            # A script with no shebang goes to the shell, as with `env` and every `execvp`.
            return start("/bin/sh", "--", shutil.which(words[0]) or words[0], *words[1:])

        _bystanders.update(proc.descendants(os.getpid()))
        self._group_signals = GroupSignals()
        try:
            self._process = start(*spec.command)
        except OSError as error:
            self.start_error = f"cannot run {spec.command[0]}: {error.strerror}"
            tell(self.start_error)
            self.exit_code = 127 if isinstance(error, FileNotFoundError) else 126

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def wait(self) -> None:
        if self._process is None:
            return
        earlier_peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
        # A timer wakes us, because `sigtimedwait` returns garbage when Ctrl-Z outlasts its timeout.
        signal.setitimer(signal.ITIMER_REAL, self._read())
        while (status := self._reap(self._process.pid)) is None:
            received = signal.sigwaitinfo(HANDLED_SIGNALS)
            if received.si_signo in TERMINATING_SIGNALS:
                self._note_request(received)
            if self._should_forward(received, self._process.pid):
                with suppress(PermissionError):  # As for a command that runs under sudo.
                    os.kill(self._process.pid, received.si_signo)
            if received.si_signo == signal.SIGTSTP:
                _suspend()
            if received.si_signo == signal.SIGALRM:
                signal.setitimer(signal.ITIMER_REAL, self._read())
        signal.setitimer(signal.ITIMER_REAL, 0)
        if slurm.is_on_a_node(os.environ) and not self.requests:
            # The command may have had its SIGTERM before we have ours.
            seconds = _SLURM_ROUND_SECONDS if status else 0
            if late := signal.sigtimedwait(TERMINATING_SIGNALS, seconds):
                self._note_request(late)
        self._group_signals.close()
        self._process.returncode = self.status = status
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
        # Until its exec the child was a copy of us, and the kernel counts that in its peak.
        # Ours is not taken from `getrusage`, which likewise counts whatever started us.
        ourselves = proc.read_process(os.getpid())
        our_peak = ourselves.peak_resident_bytes if ourselves else 0
        self.exit_code = status if status >= 0 else 128 - status
        self.interrupted = status == -signal.SIGINT
        if self.oom_killed:
            self.exit_code = _OOM_EXIT_CODE
        with suppress(Exception):  # A fault in the measuring must not change the exit status.
            single_peak = peak if peak > max(our_peak, earlier_peak) else 0
            self.meter.finish(single_peak, has_failed=bool(self.exit_code))
            if not self.oom_killed and self.meter.ran_out_of_memory(self.exit_code):
                self.oom_killed = True
                tell("the kernel killed the job for lack of memory")

    def kill(self, reason: str) -> None:
        """Any thread may call this. The post-mortem then gives the reason."""
        self.requests.append(Request(signal.SIGKILL, time.perf_counter_ns(), "", reason))
        _kill_descendants()

    def _note_request(self, received: signal.struct_siginfo) -> None:
        self.was_asked_to_end, now = True, time.perf_counter_ns()
        self.requests.append(Request(received.si_signo, now, _sender_of(received)))

    def _should_forward(self, received: signal.struct_siginfo, command_pid: int) -> bool:
        number = received.si_signo
        # These are about this process: its timer, its CPU limit, or a write of its own that failed.
        is_ours = received.si_pid == os.getpid() or (
            received.si_code == _SI_KERNEL and number in (signal.SIGALRM, signal.SIGXCPU)
        )
        if is_ours or number == signal.SIGCHLD:
            return False
        if _sender_of(received).startswith(SLURM_DAEMON):
            # A site's Slurm signals either the task alone or all of its processes, in any group.
            # SIGCONT comes just before SIGTERM, must not delay it, and does no harm twice.
            if number == signal.SIGCONT:
                return True
            time.sleep(_SLURM_ROUND_SECONDS)
            if not self._group_signals.take(number):
                return True
            # Slurm often sends two, and the command has had the second as well.
            signal.sigtimedwait({number}, 0)
            return False
        return not (self._group_signals.take(number) and os.getpgid(command_pid) == os.getpgrp())

    def _read(self) -> float:
        """Measure the tree and enforce the limit. Returns the time until the next reading."""
        started = time.thread_time()
        try:
            held = self.meter.read().certain_memory_bytes
        except Exception as error:  # The job would die with us.
            if not self._has_misread:
                tell(f"cannot measure the job: {error!r}")
            self._has_misread = True
            return _READ_SECONDS[1]
        if self._limit and held > self._limit and not self.oom_killed:
            self.oom_killed = True
            self.largest_pid = max(proc.descendants(os.getpid()), key=held_by, default=0)
            _kill_descendants()
            tell(
                f"the job used {format_bytes(held)}, over its --memory of "
                f"{format_bytes(self._limit)}, and was killed"
            )
        shortest, longest = _READ_SECONDS
        self._pause = min(2 * self._pause, _READ_SECONDS_UNDER_A_LIMIT if self._limit else longest)
        if held > _NEW_HEIGHT * self._height or held > _NEAR_THE_LIMIT * self._limit > 0:
            self._pause, self._height = shortest, max(held, self._height)
        return max(self._pause, min((time.thread_time() - started) / _READING_BUDGET, longest))

    @staticmethod
    def _reap(command_pid: int) -> int | None:
        """Reap the orphans that we adopted too. Returns the command's status once it has one."""
        status = None
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == command_pid:
                    status = os.waitstatus_to_exitcode(ended[1])
        return status


def _sender_of(received: signal.struct_siginfo) -> str:
    return os.fsdecode(proc.read(f"/proc/{received.si_pid}/comm")).strip()


def held_by(pid: int) -> int:
    process = proc.read_process(pid)
    return process.private_bytes + process.shared_bytes if process else 0


def _suspend() -> None:
    """Stop as SIGTSTP does by default, so that the shell sees Ctrl-Z work."""
    signal.raise_signal(signal.SIGTSTP)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTSTP})
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTSTP})


def _kill_descendants() -> None:
    killed = set(_bystanders)
    # Again and again, because a process may fork between the listing and the signal.
    while fresh := set(proc.descendants(os.getpid())) - killed:
        killed |= fresh
        for pid in fresh:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
