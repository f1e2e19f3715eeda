"""Starts the suite, restarts what dies, and stops it all in order."""

import fcntl
import json
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import IO

from trimtab_cli.local import health
from trimtab_cli.local.child import Child
from trimtab_cli.local.ports import PortChoice, Ports
from trimtab_cli.local.suite import MONGODB, NATS, SHARE_VARIABLE, inherited_variables, plan_suite
from trimtab_cli.local.trials import end_orphaned_trials
from trimtab_core import linux, proc, tls
from trimtab_core.access import credentials
from trimtab_core.access.sign_in import CONSOLE
from trimtab_core.errors import AlreadyExistsError, UnavailableError
from trimtab_core.home import Home, machine_id

START_SECONDS = 120.0
STOP_SECONDS = 30.0
_POLL_SECONDS = 0.1
# Slower while all is well, since each poll takes a core from the jobs for a moment.
_RESTING_POLL_SECONDS = 0.5


def children_lock_file(home: Home) -> Path:
    """Every child holds this lock, so it stays taken while any outlives a killed supervisor."""
    return home.run / "children.lock"


def take_lock(file: Path, seconds: float) -> IO[str] | None:
    lock = file.open("a")
    deadline = time.monotonic() + seconds
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return lock
        if time.monotonic() > deadline:
            lock.close()
            return None
        time.sleep(_POLL_SECONDS / 4)


@contextmanager
def taken_over(home: Home) -> Iterator[int]:
    """Keeps everyone else from starting processes there. Yields the children's lock."""
    # A client that asks whether the services are up holds this lock for a moment, so we wait.
    lock = take_lock(home.lock_file, 0.5)
    if lock is None:
        raise AlreadyExistsError(
            f"{home.root} is in use: its services, a backup or a restore are already running"
        )
    with lock:
        home.state_file.unlink(missing_ok=True)
        held = take_lock(children_lock_file(home), STOP_SECONDS)
        if held is None:
            raise UnavailableError(
                "processes of an earlier `trimtab up` are still running; "
                f"`fuser -k {children_lock_file(home)}` ends them"
            )
        with held:
            yield held.fileno()


class Supervisor:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._servers: list[Child] = []
        self._services: list[Child] = []
        # The TLS files with which the services and the home's clients make their calls.
        self._tls = tls.from_variables(inherited_variables())
        self._asked_to_stop = False
        self._published = ""

    def run(self, port_choice: PortChoice, on_ready: Callable[[], None]) -> None:
        """Return after SIGINT, SIGTERM or SIGHUP, when everything has stopped."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._ask_to_stop)
        linux.adopt_orphans()
        with ExitStack() as cleanup:
            held = cleanup.enter_context(taken_over(self._home))
            ports = cleanup.enter_context(closing(Ports(port_choice)))
            servers, services = plan_suite(self._home, ports, cleanup)
            self._servers = [Child(p, self._home.logs, held) for p in servers]
            self._services = [Child(p, self._home.logs, held) for p in services]
            cleanup.callback(self._stop_all)
            self._start_all()
            if not self._asked_to_stop:
                self._publish("ready")
                on_ready()
            self._supervise()

    @property
    def _children(self) -> list[Child]:
        return self._servers + self._services

    def _ask_to_stop(self, *_: object) -> None:
        self._asked_to_stop = True

    def _start_all(self) -> None:
        for child in self._children:
            child.start()
        self._publish("starting")
        deadline = time.monotonic() + START_SECONDS
        for service in self._services:
            while not self._asked_to_stop and (problem := self._why_not_ready(service)):
                self._require_all_alive()
                if time.monotonic() > deadline:
                    raise UnavailableError(f"{problem}; the logs are in {self._home.logs}")
                time.sleep(_POLL_SECONDS)

    def _require_all_alive(self) -> None:
        for child in self._children:
            if child.pid is None:
                raise UnavailableError(
                    f"{child.program.name} {child.ending()} while starting. "
                    f"From {child.log_file}:\n{child.log_tail()}"
                )

    def _why_not_ready(self, service: Child) -> str | None:
        checks = health.service_checks(service.program.addresses["http"], self._tls)
        if not checks.get("serving"):
            return f"{service.program.name} did not start, or cannot reach MongoDB"
        for server, title in ((MONGODB, "MongoDB"), (NATS, "NATS")):
            if not checks.get(server, True):
                return f"{service.program.name} cannot reach {title}"
        return None

    def _supervise(self) -> None:
        while not self._asked_to_stop:
            for child in self._children:
                child.keep_running()
            self._publish("ready")
            self._reap_orphans()
            is_well = all(child.pid for child in self._children)
            time.sleep(_RESTING_POLL_SECONDS if is_well else _POLL_SECONDS)

    def _reap_orphans(self) -> None:
        with suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                # Asking a child for its pid reaps it if it is one of ours.
                if ended.si_pid not in [child.pid for child in self._children]:
                    os.waitpid(ended.si_pid, os.WNOHANG)

    def _stop_all(self) -> None:
        self._publish("stopping")
        stop_children(self._services)
        stop_children(self._servers)
        end_orphaned_trials(self._home)
        # What remains was left by a service that was killed.
        deadline = time.monotonic() + STOP_SECONDS
        while (leftovers := proc.descendants(os.getpid())) and time.monotonic() < deadline:
            for pid in leftovers:
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(_POLL_SECONDS / 10)
            self._reap_orphans()
        self._home.state_file.unlink(missing_ok=True)

    def _publish(self, phase: str) -> None:
        processes = {
            child.program.name: {
                "pid": child.pid,
                "restarts": child.restarts,
                **child.program.addresses,
                # The console is the one process that cannot be asked for its version.
                **({"version": child.installed} if child.program.name == CONSOLE else {}),
            }
            for child in self._children
        }
        state = json.dumps(
            {
                "pid": os.getpid(),
                "host": socket.gethostname(),
                "machine": machine_id(),
                "is_shared": bool(os.environ.get(SHARE_VARIABLE)),
                "phase": phase,
                "processes": processes,
                "tls": tls.as_variables(self._tls),
            }
        )
        if state != self._published:
            with suppress(OSError):  # A full disk must not end the supervision.
                credentials.write_private(self._home.state_file, state)
                self._published = state


def stop_children(children: Sequence[Child]) -> None:
    for child in children:
        child.send_signal(signal.SIGTERM)
        child.send_signal(signal.SIGCONT)
    deadline = time.monotonic() + STOP_SECONDS
    while any(child.pid for child in children):
        if time.monotonic() > deadline:
            for child in children:
                child.send_signal(signal.SIGKILL)
        time.sleep(_POLL_SECONDS / 4)
