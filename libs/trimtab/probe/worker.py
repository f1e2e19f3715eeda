"""Samples a loader's worker process, for the rank that it serves."""

import multiprocessing.util
import os
import threading
import time
from contextlib import suppress

from trimtab.probe import channel
from trimtab.probe.account import Account
from trimtab.probe.memory import HolderSearch
from trimtab.probe.probe import own_threads, start_thread, take_all
from trimtab.probe.sampler import Sampler

_SEND_SECONDS = 1.0


class WorkerSampler:
    def __init__(self) -> None:
        parent = multiprocessing.parent_process()
        self._rank_pid = (parent and parent.pid) or os.getppid()
        account = Account()
        account.follow_this_thread()
        self._sampler = Sampler(account, own_threads)
        self._holders = HolderSearch()
        self._channel: channel.Channel | None = None
        self._sending = threading.Lock()
        start_thread(self._run, "trimtab")
        # A worker leaves without running atexit's functions, and many live for under a second.
        multiprocessing.util.Finalize(None, self._send, exitpriority=0)

    def _run(self) -> None:
        sampler = self._sampler
        sampler.start()
        send_at = time.monotonic() + _SEND_SECONDS
        while True:
            sampler.before_sleep()
            time.sleep(sampler.seconds_to_next(quickly=False))
            sampler.sample()
            self._holders.look_if_due(None)
            if self._holders.risen_bytes:
                self._holders.take_census(in_worker=True)
            if time.monotonic() >= send_at:
                send_at = time.monotonic() + _SEND_SECONDS
                self._send()

    def _send(self) -> None:
        """The rank may join later than we start, so each call tries to connect."""
        if not self._sending.acquire(blocking=False):
            return
        with suppress(OSError):
            samples = take_all(self._sampler.samples)
            if self._channel is None:
                name = os.environ.get(channel.UPLINK_VARIABLE)
                peer = channel.connect(name or channel.name_within(self._rank_pid))
                self._channel = channel.Channel(peer) if peer else None
            if self._channel is not None:
                frames = self._sampler.frames.take_new()
                sent = {
                    "samples": samples,
                    "frames": frames,
                    "holders": take_all(self._holders.found),
                }
                self._channel.send({"worker": self._rank_pid, **sent})
        self._sending.release()
