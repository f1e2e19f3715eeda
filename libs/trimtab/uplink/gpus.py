"""Counts a rank's GPU time into its profile, since host time is lost only while the GPU is idle."""

import time
from collections import Counter
from collections.abc import Sequence

from trimtab import signals
from trimtab.probe.channel import Message
from trimtab.signals import Signal
from trimtab.uplink.profile import RankProfile
from trimtab_core import phases
from trimtab_core.usage.gpus import read_gpus

_PAUSES = {phases.EVALUATION, phases.CHECKPOINT, phases.COMPILATION}
_MOST_IN_PAUSES = 0.1


class GpuWatch:
    """NVML tells of its last second or less, so a reading counts only if steps surround it.

    That leaves out the start-up, evaluation, saves, and whatever follows the last step.
    """

    def __init__(self, pid: int, profile: RankProfile) -> None:
        self._pid = pid
        self._profile = profile
        self._uuids: Sequence[str] = ()
        self._read_at = time.monotonic()
        self._has_stepped = self._is_training = False
        self._held: dict[Signal, float] = {}

    def read(self) -> None:
        now, before = time.monotonic(), self._read_at
        self._read_at = now
        gpus = read_gpus({self._pid}, self._uuids) if self._is_training else []
        # A rank often has a context on other ranks' GPUs too, and runs nothing there.
        shares = [(gpu.busy, -gpu.busy_with_others) for gpu in gpus if gpu.busy is not None]
        if shares:
            own, others = map(abs, max(shares))
            counted = {signals.GPU_WATCHED: 1, signals.GPU_BUSY: own, signals.GPU_TAKEN: others}
            for signal, share in counted.items():
                self._held[signal] = self._held.get(signal, 0) + share * (now - before)

    def take(self, records: Message) -> None:
        """Call this once the profile has been given the same records."""
        self._uuids = records.get("gpus") or self._uuids
        spent: Counter[bool] = Counter()
        for piece in [*records["slices"], records["open_slice"] or {}]:
            for path, ns in piece.get("spent_ns", {}).items():
                spent[not _PAUSES.isdisjoint(path.split(phases.SEPARATOR))] += ns
        has_steps = any(piece["steps"] for piece in records["slices"])
        self._is_training = self._has_stepped and spent[True] <= _MOST_IN_PAUSES * spent.total()
        self._has_stepped |= has_steps
        if self._is_training and has_steps:
            for signal, seconds in self._held.items():
                self._profile.count(signal, seconds)
        if has_steps or not self._is_training:
            self._held = {}
