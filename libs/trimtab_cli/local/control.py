"""Starts and stops the supervisor of a home."""

import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from trimtab_cli.local import programs, supervisor
from trimtab_cli.local.ports import PortChoice
from trimtab_cli.local.suite import SHARE_VARIABLE, check_tls, inherited_variables
from trimtab_cli.local.trials import end_orphaned_trials
from trimtab_core.access import credentials
from trimtab_core.errors import UnavailableError
from trimtab_core.home import Home

_POLL_SECONDS = 0.05


def run_in_foreground(home: Home, ports: PortChoice, on_ready: Callable[[], None]) -> None:
    check_tls()
    credentials.prepare_home(home)
    programs.fetch_missing()
    logging.basicConfig(format="trimtab: %(message)s")
    supervisor.Supervisor(home).run(ports, on_ready)


def start_detached(home: Home, ports: PortChoice, seconds: float | None = None) -> None:
    """Return once the services are ready, whether this call or another started them.

    After `seconds` it raises, and leaves them starting.
    """
    seconds = seconds or 2 * supervisor.START_SECONDS
    deadline = time.monotonic() + seconds
    while (home.state() or {}).get("phase") != "ready":
        _require_here(home)
        if not home.is_up():
            with suppress(subprocess.TimeoutExpired):
                _start_daemon(home, ports, seconds)
        elif time.monotonic() > deadline:
            raise UnavailableError(f"the services are not up yet; the logs are in {home.logs}")
        else:
            time.sleep(_POLL_SECONDS)


def stop(home: Home) -> bool:
    """Return once nothing is running. False if nothing was."""
    _require_here(home)
    was_up = home.is_up()
    deadline = time.monotonic() + 3 * supervisor.STOP_SECONDS
    while home.is_up():
        if time.monotonic() > deadline:
            raise UnavailableError(f"the services did not stop; the logs are in {home.logs}")
        if state := home.state():
            with suppress(ProcessLookupError):
                os.kill(state["pid"], signal.SIGTERM)
                os.kill(state["pid"], signal.SIGCONT)
        time.sleep(_POLL_SECONDS)
    lock_file = supervisor.children_lock_file(home)
    if lock_file.exists() and (lock := supervisor.take_lock(lock_file, supervisor.STOP_SECONDS)):
        lock.close()
    # A supervisor that was killed has not ended them.
    return end_orphaned_trials(home) or was_up


def _require_here(home: Home) -> None:
    if host := home.other_host():
        raise UnavailableError(
            f"the services of {home.root} run on {host}; run this there, or start them there with "
            f"{SHARE_VARIABLE} set to an address that this machine can reach"
        )


def _start_daemon(home: Home, ports: PortChoice, seconds: float) -> None:
    check_tls()
    credentials.prepare_home(home)
    programs.fetch_missing()
    log_file = home.logs / "supervisor.log"
    with log_file.open("ab") as log:
        report = subprocess.run(
            [sys.executable, "-P", "-m", "trimtab_cli.local.daemon", ports],
            env={**inherited_variables(), "TRIMTAB_HOME": str(home.root)},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
            timeout=seconds,
            check=False,
        ).stdout
    if not report:
        raise UnavailableError(f"the start was cut short; see {log_file}")
    if error := json.loads(report)["error"]:
        raise UnavailableError(error)
