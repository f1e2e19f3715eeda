"""Tells a trial's supervisor of each step, and holds the job still once it has made enough."""

import atexit
import dataclasses
import fcntl
import math
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from time import perf_counter_ns
from typing import Any, NamedTuple

from trimtab.probe import channel
from trimtab.probe.account import Account, Slice
from trimtab.settings.hooks import after_each_step, before_call, when_imported
from trimtab.settings.loaders import watch_loaders
from trimtab.settings.setting import Observation
from trimtab.trial.losses import Losses
from trimtab_core import phases

_SEND_NS = 50_000_000
_FLUSH_SECONDS = 2.0
# Time in one of these within another counts for the first.
_SET_APART = (phases.COMPILATION, phases.CHECKPOINT, phases.EVALUATION)


class Step(NamedTuple):
    """The time from the end of one step to the end of the next."""

    seconds: float
    work: float = 0.0
    # These three are parts of `seconds`.
    compiling: float = 0.0
    saving: float = 0.0
    evaluating: float = 0.0
    begins_epoch: bool = False


class Rhythm(NamedTuple):
    """What the job's loader and trainer say of steps that may be yet to come. 0 means unknown."""

    epoch_steps: float = 0.0
    # The steps that can be served from batches that were loaded ahead.
    prefetched_steps: float = 0.0
    workers: int = 0
    # How long the workers took to give an epoch's first batch, unless they are kept between epochs.
    epoch_start_seconds: float = 0.0
    # The steps after which an evaluation or a save is due, whichever comes later.
    scheduled_steps: float = 0.0
    # Whether the trainer has been told to stop within its first epoch, or at the end of it.
    is_one_epoch: bool = False


def _die_with_supervisor(socket_name: str) -> socket.socket | None:
    """A trial must not train on once its supervisor has been killed.

    Nothing is ever sent on this socket, and the kernel kills the process when it is hung up on.
    """
    lifeline = channel.connect(socket_name)
    if lifeline is None:
        os.kill(os.getpid(), signal.SIGKILL)
    else:
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    return lifeline


class Reporter:
    def __init__(self, socket_name: str, last_step: int, losses: Losses) -> None:
        self._socket_name, self._last_step, self._losses = socket_name, last_step, losses
        self._loaders = watch_loaders()
        self._scheduled, self._is_one_epoch = 0.0, False
        self._begin()
        self._lifeline = _die_with_supervisor(socket_name)
        os.register_at_fork(after_in_child=self._begin)

    def _begin(self) -> None:
        self._channel: channel.Channel | None = None
        self._sending = threading.Lock()
        self._unsent: list[Step] = []
        self._count = self._sent_ns = 0
        self._ended_ns, self._checking_ns = perf_counter_ns(), self._loaders.checking_ns
        self._slice: Slice | None = None
        self._spent = [0, 0, 0]
        # The training loader, its count of epochs, and its count of batches after the first step.
        self._source: Any = None
        self._epoch = self._first_batches = 0

    def follow_steps(self) -> None:
        after_each_step(self._after_step)
        when_imported("transformers.trainer_callback", self._ask_hugging_face)
        for name in ("lightning.pytorch", "pytorch_lightning"):
            when_imported(name, self._ask_lightning)

    def tell_of_setting(self, name: str, seen: Observation, weight: float) -> None:
        self._send({"setting": name, "seen": dataclasses.asdict(seen), "weight": weight})

    def tell_of_tracker(self, name: str) -> None:
        self._send({"tracker": name})

    def _after_step(self, count: int, account: Account, work: float) -> None:
        now, checking = perf_counter_ns(), self._loaders.checking_ns
        passed = now - self._ended_ns - (checking - self._checking_ns)
        parts = self._set_apart(account, checking - self._checking_ns)
        self._ended_ns, self._checking_ns, self._count = now, checking, count
        self._unsent.append(Step(passed / 1e9, work, *parts, self._begins_epoch()))
        self._losses.end_step(count)
        if count == 1:
            # A rank that was forked holds only its parent's lifeline.
            self._ranks_lifeline = _die_with_supervisor(self._socket_name)
            atexit.register(self._flush)
            # A process that multiprocessing started leaves without running atexit's functions.
            if util := sys.modules.get("multiprocessing.util"):
                util.Finalize(None, self._flush, exitpriority=1)
        if count == self._last_step:
            self._stand_still()
        elif now - self._sent_ns > _SEND_NS:
            self._sent_ns = now
            self._flush(is_last=False)

    def _set_apart(self, account: Account, checking_ns: int) -> tuple[float, float, float]:
        """A slice holds whole steps, so what it has gained since the last one is this step's."""
        totals = [0, 0, 0]
        for path, spent in account.open.spent_ns.items():
            for index, name in enumerate(_SET_APART):
                if name in path and name in path.split(phases.SEPARATOR):
                    totals[index] += spent
                    break
        before = self._spent if account.open is self._slice else [0, 0, 0]
        self._slice, self._spent = account.open, totals
        compiling, saving, evaluating = (a - b for a, b in zip(totals, before, strict=True))
        return compiling / 1e9, saving / 1e9, max(0, evaluating - checking_ns) / 1e9

    def _begins_epoch(self) -> bool:
        """The loader that gave the last batch before a step's end is the training loader."""
        source = self._loaders.latest
        if source is None:
            return False
        if self._count == 1:
            self._first_batches = source.batches
        is_next = source.epochs != self._epoch if source is self._source else source.epochs == 1
        is_new = is_next and source.position <= self._first_batches
        self._source, self._epoch = source, source.epochs
        return is_new

    def _rhythm(self) -> Rhythm:
        source = self._source
        if source is None:
            return Rhythm(scheduled_steps=self._scheduled)
        batches = max(1, round(source.batches / self._count))
        return Rhythm(
            math.ceil(source.length / batches),
            source.prefetched / batches,
            source.workers,
            source.start_ns / 1e9 if source.workers and not source.is_persistent else 0.0,
            self._scheduled,
            self._is_one_epoch,
        )

    def _flush(self, *, is_last: bool = True) -> None:
        if not self._count:
            return
        steps, self._unsent = self._unsent, []
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        self._send(
            {
                "steps": steps,
                "rhythm": self._rhythm(),
                "losses": self._losses.take(is_last=is_last),
                "has_gpu": bool(cuda and cuda.is_initialized()),
            }
        )

    def _stand_still(self) -> None:
        """Goes no further, so that neither an evaluation nor the final save is begun."""
        from trimtab import _lifecycle

        self._flush()
        probe = _lifecycle.current_probe()
        _lifecycle.finish(probe, failed=False, seconds=_FLUSH_SECONDS, wait_for_collector=False)
        self._send({"is_still": True})
        with suppress(OSError):
            while self._channel is not None:
                self._channel.receive()
        os.kill(os.getpid(), signal.SIGKILL)

    def _send(self, message: channel.Message) -> None:
        with self._sending, suppress(OSError):
            if self._channel is None and (peer := channel.connect(self._socket_name)):
                self._channel = channel.Channel(peer)
            if self._channel is not None:
                self._channel.send({"trial": os.getpid(), **message})
                return
        os.kill(os.getpid(), signal.SIGKILL)

    def _ask_hugging_face(self, module: Any) -> None:
        def note(arguments: dict[str, Any]) -> None:
            options, state = arguments["args"], arguments["state"]
            periods = [
                getattr(state, f"{kind}_steps", 0) or 0
                for kind in ("eval", "save")
                if getattr(options, f"{kind}_strategy", "") == "steps"
            ]
            self._scheduled = max((p for p in periods if p < state.max_steps), default=0)
            self._is_one_epoch = state.num_train_epochs == 1

        before_call(module.CallbackHandler, "on_train_begin", note)

    def _ask_lightning(self, module: Any) -> None:
        def note(arguments: dict[str, Any]) -> None:
            trainer = arguments["self"]
            saves = [getattr(each, "_every_n_train_steps", 0) for each in trainer.callbacks]
            checks = trainer.val_check_interval
            self._scheduled = max(checks if isinstance(checks, int) else 0, *saves, 0)
            self._is_one_epoch = trainer.max_epochs == 1

        before_call(module.Trainer, "fit", note)
