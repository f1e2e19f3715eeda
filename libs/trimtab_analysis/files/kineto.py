"""Gathers the events that Kineto, the library beneath torch.profiler, writes, into columns."""

import math
import re
from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trimtab_analysis.files.events import Event
from trimtab_analysis.gpu.activities import Activities, Activity, Events, Role
from trimtab_analysis.gpu.steps import STEP_MARK

# The first that matches a category, in lower case, gives its role. Other devices than NVIDIA's and
# AMD's have prefixes of their own, and before 2022 the categories had none.
_CATEGORIES = (
    (re.compile(r"^(cpu_op|operator|)$"), Role.OPERATOR),
    (re.compile(r"^user_annotation$"), Role.ANNOTATION),
    (re.compile(r"^python(_function)?$"), Role.PYTHON),
    (re.compile(r"(runtime|driver)$"), Role.CALL),
    (re.compile(r"_user_annotation$"), Role.DEVICE_MARK),
    (re.compile(r"^(kernel|mtia_ccp_events)$"), Role.KERNEL),
    (re.compile(r"mem(cpy|set)$"), Role.MEMORY),
)
# NCCL's kernels, those of its likes for other devices, and the collectives of vLLM, DeepEP and
# PyTorch's symmetric memory.
_COLLECTIVE = re.compile(
    r"^(void )?(\(anonymous namespace\)::|\w+::)*"
    r"((n|r|ms|h|one)ccl|nvshmem|cross_device_reduce|deep_ep::"
    r"|(one_shot|two_shot|multimem)_all_(reduce|gather))",
    re.IGNORECASE,
)
_WITH_HOST = re.compile("HtoD|DtoH|H2D|D2H|M2D|D2M|HostToDevice|DeviceToHost", re.IGNORECASE)
_ADDRESS = re.compile(" at 0x[0-9a-f]+")
_LONGEST_NAME = 500
# Names past this many characters, with a hundred added for each, are not told apart.
_MOST_CHARACTERS = 20_000_000
# Kineto gives an event whose start or end it lost the time 0. No trace is this long.
_DAY_MICROSECONDS = 86_400e6


class _Columns:
    def __init__(self, *, is_correlated: bool) -> None:
        self.activity, self.start, self.duration = array("i"), array("d"), array("f")
        self.correlation = array("I") if is_correlated else None

    def take(self, activities: list[Activity], origin: float) -> Events:
        """Sorts one column at a time and frees its source, so that memory is not doubled."""
        start = np.asarray(self.start)
        start -= origin
        order = np.argsort(start, kind="stable").astype(np.int32)
        order = order[((start > -_DAY_MICROSECONDS) & (start < _DAY_MICROSECONDS))[order]]
        start = start[order]
        del self.start[:]
        start /= 1e6
        activity, duration = np.asarray(self.activity)[order], np.asarray(self.duration)[order]
        del self.activity[:], self.duration[:]
        duration /= 1e6
        correlation = np.empty(0, np.uint32)
        if self.correlation:
            correlation = np.asarray(self.correlation)[order]
            del self.correlation[:]
        return Events(activities, activity, start, duration, correlation)


class Gatherer:
    """Takes complete events, which are those with a duration, in any order."""

    def __init__(self) -> None:
        self._host = _Columns(is_correlated=False)
        self._calls = _Columns(is_correlated=True)
        self._device = _Columns(is_correlated=True)
        self._numbers: dict[Activity, int] = {}
        self._tracks: dict[tuple[str, ...], int] = {}
        self._known: dict[tuple[Any, ...], tuple[_Columns | None, int]] = {}
        self._characters = 0
        # The ids of the processes that mark steps.
        self.processes: set[str] = set()

    def add(self, event: Event) -> None:
        """This runs for every event, so all that can be worked out once is in `_classify`."""
        key = event["name"], event.get("cat", ""), event.get("pid"), event.get("tid")
        columns, number = self._known.get(key) or self._classify(key, event)
        if columns is None:
            return
        start, duration = float(event["ts"]), float(event["dur"])
        if not math.isfinite(start + duration):
            raise ValueError("a time is not finite")
        if 0 <= duration < _DAY_MICROSECONDS:
            columns.activity.append(number)
            columns.start.append(start)
            columns.duration.append(duration)
            if columns.correlation is not None:
                about = event.get("args")
                columns.correlation.append(int((about and about.get("correlation")) or 0) % 2**32)

    def finish(self) -> Activities:
        tables = self._host, self._calls, self._device
        origin = float(np.median(max((each.start for each in tables), key=len) or [0.0]))
        activities = list(self._numbers)
        host, calls, device = (each.take(activities, origin) for each in tables)
        return Activities(host, calls, device, _launches(calls, device), origin / 1e6)

    def _classify(self, key: tuple[Any, ...], event: Event) -> tuple[_Columns | None, int]:
        name, category, process, thread = key
        role = _role(name, category.lower())
        is_full, group = self._characters > _MOST_CHARACTERS, ""
        if role is None:
            found: tuple[_Columns | None, int] = None, 0
        else:
            columns = self._columns(role)
            if role is Role.COLLECTIVE:
                group = str((event.get("args") or {}).get("Process Group Name", ""))[:_LONGEST_NAME]
            if STEP_MARK.match(name):
                self.processes |= {str(process)} if role is not Role.DEVICE_MARK else set()
            elif is_full and role is not Role.COLLECTIVE:
                name = "(other)"
            track = (str(process),) if columns is self._device else (str(process), str(thread))
            activity = Activity(
                role,
                _ADDRESS.sub("", name[:_LONGEST_NAME]),
                self._tracks.setdefault(track, len(self._tracks)),
                group,
            )
            found = columns, self._numbers.setdefault(activity, len(self._numbers))
        # One kernel serves many process groups, so a collective is looked at every time.
        if not is_full and role is not Role.COLLECTIVE:
            self._known[key] = found
            self._characters += len(key[0]) + 100
        return found

    def _columns(self, role: Role) -> _Columns:
        if role in (Role.KERNEL, Role.COLLECTIVE, Role.COPY, Role.MEMORY):
            return self._device
        return self._calls if role is Role.CALL else self._host


def _role(name: str, category: str) -> Role | None:
    """None for what is neither the host's nor work, such as a stream's wait for another."""
    if not isinstance(name, str):
        raise TypeError("the name is not text")
    role = next((role for pattern, role in _CATEGORIES if pattern.search(category)), None)
    if role is Role.KERNEL and _COLLECTIVE.match(name):
        return Role.COLLECTIVE
    if role is Role.MEMORY and _WITH_HOST.search(name):
        return Role.COPY
    return None if role is Role.DEVICE_MARK and not STEP_MARK.match(name) else role


def _launches(calls: Events, device: Events) -> NDArray[np.int32]:
    """The kernels of a CUDA graph all have the one call that launched it."""
    if not len(calls):
        return np.full(len(device), -1, np.int32)
    order = np.argsort(calls.correlation, kind="stable").astype(np.int32)
    found = order[np.searchsorted(calls.correlation[order], device.correlation) % len(order)]
    found[(calls.correlation[found] != device.correlation) | (device.correlation == 0)] = -1
    return found
