"""The probe of this process: made at first need, made anew after a fork, and stopped at exit."""

import atexit
import importlib
import logging
import os
import socket
import sys
import threading
from collections.abc import Callable

from trimtab.probe import channel, exit_status, last_words
from trimtab.probe.collections import watch_collections
from trimtab.probe.placement import Placement, find_placement
from trimtab.probe.probe import Probe, own_threads
from trimtab_core.errors import InvalidInputError
from trimtab_core.identity import JOINED_VARIABLE
from trimtab_core.switches import AUTO_TRACE_VARIABLE, NO, is_disabled

log = logging.getLogger("trimtab")

FINISH_SECONDS = 5.0

# Each of these is called with the new probe when one takes the place of the last.
followers: list[Callable[[Probe], None]] = []
_lock = threading.RLock()
_current: Probe | None = None


def current_probe() -> Probe:
    """The probe joins its run when its first step ends, so torchrun and other helpers never do."""
    with _lock:
        return _current or _renew()


def join(name: str | None, rank: int | None, world_size: int | None, auto_trace: bool) -> Probe:
    """Join now, unless the process has. After a probe has finished, this begins another."""
    with _lock:
        probe = current_probe()
        if probe.has_finished:
            probe = _renew()
        if probe.placement is None:
            _start(probe, name, rank, world_size, auto_trace)
        return probe


def finish(probe: Probe, *, failed: bool, seconds: float, wait_for_collector: bool = True) -> None:
    if probe.is_active and probe.placement is not None:
        os.environ.pop(JOINED_VARIABLE, None)
    ending = exit_status.how_it_is_ending() if failed and probe.is_active else None
    if ending and probe.placement is not None and probe.placement.is_owner:
        probe.tell_ending(ending)
    probe.stop(
        ending["status"] if ending else int(failed), seconds, wait_for_collector=wait_for_collector
    )


def _renew() -> Probe:
    global _current
    probe = _current = Probe(auto_trace=os.environ.get(AUTO_TRACE_VARIABLE, "").lower() not in NO)
    probe.recorder.on_first_step = lambda: _join_unasked(probe)
    if is_disabled():
        probe.go_quiet()
    for follow in followers:
        follow(probe)
    return probe


def _join_unasked(probe: Probe) -> None:
    with _lock:
        if probe.placement is None:
            _start(probe, None, None, None, auto_trace=True, is_asked=False)


def _start(
    probe: Probe,
    name: str | None,
    rank: int | None,
    world_size: int | None,
    auto_trace: bool,
    *,
    is_asked: bool = True,
) -> None:
    probe.placement = Placement(name or "", "", rank or 0)
    try:
        placement = probe.placement = find_placement(name, rank, world_size)
        # A helper is a process that a rank has started, as to evaluate, and is no rank itself.
        is_a_helper = not is_asked and os.environ.get(JOINED_VARIABLE) == str(placement.rank)
        if is_a_helper or not probe.is_active:
            probe.go_quiet()
            return
        probe.start(placement, _connect(placement), auto_trace=auto_trace)
    except (InvalidInputError, ImportError, OSError, RuntimeError) as error:
        log.warning("trimtab: %s. Training goes on without Trimtab.", error)
        probe.go_quiet()
        return
    os.environ[JOINED_VARIABLE] = str(placement.rank)
    last_words.note_rank(placement.rank)
    if placement.is_owner:
        exit_status.watch_exits()
    # A multiprocessing worker leaves without running atexit's functions.
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, _finish_at_exit, exitpriority=0)


def _connect(placement: Placement) -> socket.socket:
    """Connects to the launcher's uplink, or where there is none starts one in a thread."""
    name = os.environ.get(channel.UPLINK_VARIABLE)
    if name and not placement.is_owner and (peer := channel.connect(name)):
        return peer
    # The uplink is optional: it needs gRPC, which a Python under `trimtab run` may lack.
    try:
        in_thread = importlib.import_module("trimtab.uplink.in_thread")
    except ImportError as error:
        raise ImportError(
            f"no launcher can be reached from here, and {sys.executable} lacks {error.name}; "
            "use `trimtab run` on each node, or install the SDK"
        ) from error
    started: socket.socket = in_thread.start_uplink()
    return started


@atexit.register
def _finish_at_exit() -> None:
    if _current is not None and _current.placement is not None:
        failed = exit_status.how_it_is_ending() is not None
        # An uplink in a thread ends with the process, and a launcher's does not.
        is_in_thread = "trimtab.uplink.in_thread" in sys.modules
        finish(_current, failed=failed, seconds=FINISH_SECONDS, wait_for_collector=is_in_thread)


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    own_threads.clear()
    if _current is not None:
        watch_collections(None)
        _current.go_quiet()
        _renew()


os.register_at_fork(after_in_child=_after_fork_in_child)
