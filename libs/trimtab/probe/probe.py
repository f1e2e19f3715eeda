"""One process's recorder, and the thread that serves it. Nothing here reaches the program."""

import dataclasses
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from trimtab import signals
from trimtab.probe.account import Slice
from trimtab.probe.capture import Capture, Capturer
from trimtab.probe.channel import Channel, Message
from trimtab.probe.collections import watch_collections
from trimtab.probe.control import Control, Order
from trimtab.probe.cuda import CudaTimer, cuda_in_use, open_gpus
from trimtab.probe.heartbeat import Heartbeat
from trimtab.probe.modes import Modes
from trimtab.probe.placement import Placement
from trimtab.probe.recorder import Recorder
from trimtab.probe.sampler import Sampler
from trimtab.probe.spans import SpanRecord

log = logging.getLogger("trimtab")
_T = TypeVar("_T")

_SEND_SECONDS = 1.0
# Time to notice the request to stop, and to hand the last records over.
_STOP_GRACE_SECONDS = 1.0
# What the uplink must know of the rank's own environment.
_PASSED_ON = ("TRIMTAB_TRACE_DIR", "TRIMTAB_TRACE_MAX_SIZE", "TRIMTAB_SWITCH_FILE")

# The ids of Trimtab's own threads in this process.
own_threads: set[int] = set()


class Probe:
    """Records from the moment that it is made, and has no thread until `start`."""

    def __init__(self, *, auto_trace: bool) -> None:
        self.recorder = Recorder()
        self.sampler = Sampler(self.recorder.account, own_threads)
        self.modes = Modes(self.recorder, self.sampler.frames)
        self.placement: Placement | None = None
        self.is_active = True
        self.has_finished = False
        # For each kind of block, the levels of the integrations that are marking it themselves.
        self.takers: dict[str, list[int]] = {}
        self._dropped_by_uplink = 0
        self._outbox: deque[Message] = deque()
        self._is_hurried = False
        self._leaving: Message | None = None
        self._capturer = Capturer(lambda done: self._outbox.append({"captured": done}))
        self._heartbeat = Heartbeat(self.recorder, auto_trace, self._hurry)
        self._control = Control(self.recorder, self._capturer, self._heartbeat, self._tell_progress)
        self._channel: Channel | None = None
        self._thread: threading.Thread | None = None

    @property
    def dropped(self) -> int:
        return self.recorder.dropped + self._dropped_by_uplink

    def start(self, placement: Placement, uplink: socket.socket, *, auto_trace: bool) -> None:
        self.placement = placement
        if not auto_trace:
            self._heartbeat.auto_trace = False
            self._control.skip_opening()
        join = {
            "placement": dataclasses.asdict(placement),
            "pid": os.getpid(),
            "command": sys.orig_argv,
            "auto_trace": self._heartbeat.auto_trace,
            "python": [sys.version.split()[0], [each for each in sys.path if type(each) is str]],
            "folder": os.getcwd(),  # noqa: PTH109
            "environment": {name: os.environ[name] for name in _PASSED_ON if name in os.environ},
        }
        self._outbox.appendleft({"join": join})
        channel = self._channel = Channel(uplink)
        watch_collections(self.recorder.account)
        self._thread = start_thread(lambda: self._run(channel), "trimtab")

    def stop(self, exit_code: int, seconds: float, *, wait_for_collector: bool) -> None:
        was_active, self.is_active, self.has_finished = self.is_active, False, True
        if was_active and self._thread is not None:
            watch_collections(None)
            self._capturer.close()
            if self.recorder.cuda is not None:
                self.recorder.cuda.close()
            self.recorder.account.cut()
            self._leaving = {"exit_code": exit_code, "seconds": seconds, "ack": wait_for_collector}
            self._thread.join(seconds + _STOP_GRACE_SECONDS)

    def tell_ending(self, ending: Message) -> None:
        self._outbox.append({"ending": ending})

    def go_quiet(self) -> None:
        """Stops tracing and hangs up. Also for a forked child, which lacks our thread."""
        self.is_active = False
        recorder = self.recorder
        recorder.set_switches(frozenset())
        recorder.at_boundary = recorder.cuda = None
        recorder.on_slow_step = recorder.on_first_step = lambda: None
        self.sampler.restore_switch_interval()
        if self._channel is not None:
            self._channel.close()

    def _run(self, channel: Channel) -> None:
        try:
            self._serve(channel)
            self._leave(channel)
        except OSError:
            log.debug("the uplink has gone")
        except Exception:
            log.exception("Trimtab has stopped reporting")
        finally:
            self._control.turn_all_off()
            self.go_quiet()

    def _serve(self, channel: Channel) -> None:
        sampler = self.sampler
        sampler.start()
        send_at, expires_at = 0.0, None
        while self._leaving is None:
            while self._outbox:
                channel.send(self._outbox.popleft())
            now = time.monotonic()
            if now >= send_at or self._is_hurried:
                send_at = now + _SEND_SECONDS
                channel.send({"records": self._records()})
            if expires_at is not None and now >= expires_at:
                expires_at = self._refresh_switches()
            seconds = sampler.seconds_to_next(quickly=self._heartbeat.is_tracing)
            sampler.before_sleep()
            has_orders = channel.wait(seconds)
            sampler.sample()
            self.recorder.holders.look_if_due(
                self.recorder.step_number, self.recorder.gpu_memory.held_bytes
            )
            for message in channel.receive() if has_orders else ():
                self._handle(message)
                expires_at = self._refresh_switches()

    def _leave(self, channel: Channel) -> None:
        assert self._leaving is not None
        for message in (*take_all(self._outbox), {"records": self._records(is_last=True)}):
            channel.send(message)
        channel.send({"leave": self._leaving})
        # The uplink hangs up once the collector has everything, or its time has run out.
        while self._leaving["ack"]:
            for message in channel.receive():
                self._handle(message)

    def _handle(self, message: Message) -> None:
        control = self._control
        if "switches" in message:
            revision, orders, capture = message["switches"]
            orders = [Order(*each) for each in orders]
            control.follow_service(revision, orders, Capture(*capture) if capture else None)
            self._tell_progress()
        elif "file" in message:
            control.follow_file(message["file"], changed=message["changed"])
        elif "all_off" in message:
            control.turn_all_off()
        elif self.placement is not None:
            self._dropped_by_uplink = message["dropped"]
            self.placement = dataclasses.replace(self.placement, run_id=message["run_id"])

    def _refresh_switches(self) -> float | None:
        """Applies the switches' deadlines, and returns when the next one falls."""
        # Asked first: a deadline that passes between the two calls is then met by the second.
        seconds = self._control.seconds_to_next_expiry()
        self._control.refresh()
        return None if seconds is None else time.monotonic() + seconds

    def _records(self, *, is_last: bool = False) -> Message:
        recorder, heartbeat = self.recorder, self._heartbeat
        if recorder.cuda is None and (cuda := cuda_in_use()):
            recorder.cuda = CudaTimer(recorder, cuda)
            recorder.account.count(signals.USES_GPU, 1)
        is_hurried, self._is_hurried = self._is_hurried, False
        # Asked before the drain, so that every step that it names has its spans there.
        traced = heartbeat.traced_steps()
        steps = take_all(recorder.steps)
        heartbeat.note_steps(steps)
        slices = take_all(recorder.account.closed)
        return {
            "steps": steps,
            "spans": _packed(take_all(recorder.spans)),
            "checkpoints": take_all(recorder.checkpoints),
            "scheduling": take_all(heartbeat.scheduling),
            "traced": traced,
            "stall": None if is_last else heartbeat.stall(),
            "dropped": recorder.dropped,
            "is_hurried": is_hurried,
            "slices": list(map(_plain, slices)),
            "open_slice": None if is_last else _plain(recorder.account.so_far()),
            "samples": take_all(self.sampler.samples),
            "gpu_memory": take_all(recorder.gpu_memory.readings),
            "holders": take_all(recorder.holders.found),
            "gpus": open_gpus(),
            "modes": self.modes.all(),
            # Last, so that it has every frame that the rest refers to.
            "frames": self.sampler.frames.take_new(),
        }

    def _hurry(self) -> None:
        self._is_hurried = True

    def _tell_progress(self) -> None:
        self._outbox.append({"progress": self._control.progress()})


def start_thread(work: Callable[[], None], name: str) -> threading.Thread:
    def run() -> None:
        # A signal that landed here would not wake a main thread that is asleep in a system call.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        own_threads.add(threading.get_ident())
        # By the kernel's name for it, a launcher tells this thread's work from the job's.
        with suppress(OSError), open("/proc/thread-self/comm", "w") as comm:  # noqa: PTH123
            comm.write("trimtab")
        try:
            work()
        finally:
            own_threads.discard(threading.get_ident())

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread


def take_all(records: deque[_T]) -> list[_T]:
    return [records.popleft() for _ in range(len(records))]


def _packed(spans: list[SpanRecord]) -> Message:
    """Packs spans in columns, with each label once."""
    labels, *columns = zip(*spans, strict=True) if spans else [()] * 5
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels))}
    return {"labels": list(numbers), "columns": [list(map(numbers.__getitem__, labels)), *columns]}


def _plain(piece: Slice) -> Message:
    return vars(piece) | {"signals": list(piece.signals.items())}
