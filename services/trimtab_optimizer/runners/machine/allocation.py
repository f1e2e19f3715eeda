"""Shares out the machine's cores, memory and GPUs among the trials that run on it.

What a trial asks for is its own, and it waits its turn for that. A trial that asks for no cores
never waits for them: it gets its part of the least busy ones.
"""

import asyncio
import math
import os
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from trimtab_core.errors import InvalidInputError
from trimtab_core.units import format_bytes
from trimtab_experiments.workload import Resources

_T = TypeVar("_T")
# Nothing tells us when another service's trial ends.
_POLL_SECONDS = 1.0
_OVERSUBSCRIBED = "oversubscribed"
_SHARING = "trials shared cores, so they may have disturbed each other's figures"
_SHARING_WITHIN = "a trial's containers shared cores, so the client may have slowed the service"


@dataclass(frozen=True)
class Capacity:
    cores: Sequence[int]
    memory_bytes: int
    gpus: Sequence[str] = ()

    @classmethod
    def of_this_machine(cls, gpus: str | None = None) -> "Capacity":
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        with suppress(OSError, ValueError):  # A container's own limit; "max" if it has none.
            memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        listed = gpus or os.environ.get("CUDA_VISIBLE_DEVICES")
        if listed is None:
            listed = ",".join(str(n) for n, _ in enumerate(Path("/dev").glob("nvidia[0-9]*")))
        names = [gpu for gpu in map(str.strip, listed.split(",")) if gpu not in ("", "-1")]
        return cls(sorted(os.sched_getaffinity(0)), memory, names)


@dataclass(frozen=True)
class Request:
    # One for each container that runs at the same time.
    containers: Sequence[Resources]
    parallel: int = 1
    oversubscribe: bool = False

    @property
    def cores(self) -> float:
        return round(sum(container.cores for container in self.containers), 6)

    @property
    def memory_bytes(self) -> int:
        return sum(container.memory_bytes for container in self.containers)

    @property
    def gpus(self) -> int:
        return sum(container.gpus or 0 for container in self.containers)


@dataclass(eq=False)
class Placement:
    # These two have a list for each container.
    cores: list[list[int]]
    gpus: list[list[str]]
    # The cores that no other trial's request may be given.
    reserved_cores: list[int]
    memory_bytes: int
    # A note is added later if another trial comes to share its cores.
    notes: list[str] = field(default_factory=list)

    @property
    def excesses(self) -> list[str]:
        """The notes that hold even under a runner that pins nothing to cores."""
        return [note for note in self.notes if note.startswith(_OVERSUBSCRIBED)]

    @property
    def all_cores(self) -> set[int]:
        return {core for cores in self.cores for core in cores}


class Machine:
    """`others` gives what is held by trials that this service does not run."""

    def __init__(self, capacity: Capacity, others: Callable[[], list[Placement]] = list) -> None:
        self._capacity = capacity
        self._others = others
        self._placed: list[Placement] = []
        self._released = asyncio.Event()
        # First come, first served, or a large request could wait for ever.
        self._queue = asyncio.Lock()

    def check(self, request: Request) -> None:
        if (excess := self._excess(request)) and not request.oversubscribe:
            raise InvalidInputError(
                f"resources: a trial asks for {', and '.join(excess)}; ask for less, "
                "or pass --oversubscribe to run it on what there is"
            )

    @property
    def is_waited_for(self) -> bool:
        return self._queue.locked()

    def spare_cores(self) -> list[int]:
        """The cores that no trial has been given."""
        given = {core for each in self._placed + self._others() for core in each.all_cores}
        return [core for core in self._capacity.cores if core not in given]

    @asynccontextmanager
    async def place(
        self, request: Request, held: Placement | None = None
    ) -> AsyncIterator[Placement]:
        """Wait for room, unless an earlier service started the trial and it has `held` its room."""
        placement = held or await self._wait_for_room(request)
        self._placed.append(placement)
        try:
            yield placement
        finally:
            self._placed.remove(placement)
            self._released.set()

    async def _wait_for_room(self, request: Request) -> Placement:
        self.check(request)
        if request.oversubscribe or not (request.cores or request.memory_bytes or request.gpus):
            return self._assign(request, self._placed + self._others())
        async with self._queue:
            while not self._has_room(request, placed := self._placed + self._others()):
                self._released.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS):
                        await self._released.wait()
            return self._assign(request, placed)

    def _excess(self, request: Request) -> list[str]:
        has, excess = self._capacity, []
        if request.cores > len(has.cores):
            excess.append(f"{request.cores:g} cores where this machine has {len(has.cores)}")
        if request.memory_bytes > has.memory_bytes:
            excess.append(
                f"{format_bytes(request.memory_bytes)} of memory where this machine has "
                f"{format_bytes(has.memory_bytes)}"
            )
        if request.gpus > len(has.gpus):
            plural = "s" if request.gpus > 1 else ""
            excess.append(f"{request.gpus} GPU{plural} where this machine has {len(has.gpus)}")
        return excess

    def _has_room(self, request: Request, placed: Sequence[Placement]) -> bool:
        has = self._capacity
        cores = {core for placement in placed for core in placement.reserved_cores}
        memory = sum(placement.memory_bytes for placement in placed)
        return (
            math.ceil(request.cores) <= len(has.cores) - len(cores)
            and request.memory_bytes <= max(0, has.memory_bytes - memory)
            and request.gpus <= len(has.gpus) - len(_gpu_users(placed))
        )

    def _assign(self, request: Request, placed: Sequence[Placement]) -> Placement:
        cores, reserved = self._choose_cores(request, placed)
        gpu_users = _gpu_users(placed)
        pool = sorted(self._capacity.gpus, key=lambda gpu: gpu_users[gpu])
        gpus = _deal(pool, [container.gpus or 0 for container in request.containers])
        placement = Placement(cores, gpus, reserved, request.memory_bytes)
        notes = placement.notes
        notes += [f"{_OVERSUBSCRIBED}: a trial asked for {each}" for each in self._excess(request)]
        if any(container.cores % 1 for container in request.containers):
            notes.append("a fraction of a core is not enforced: CPU requests were rounded up")
        given, every = len(placement.all_cores), len(self._capacity.cores)
        if request.parallel > 1 and given < every and not all(c.cores for c in request.containers):
            notes.append(
                f"to run {request.parallel} at once, trials were given {given} of the machine's "
                f"{every} cores each"
            )
        if sum(map(len, cores)) > len(placement.all_cores):
            notes.append(_SHARING_WITHIN)
        if any(gpu_users[gpu] for chosen in gpus for gpu in chosen):
            notes.append(f"{_OVERSUBSCRIBED}: trials shared a GPU")
        for other in placed:
            if other.all_cores & placement.all_cores:
                for sharer in (other, placement):
                    sharer.notes += [] if _SHARING in sharer.notes else [_SHARING]
        return placement

    def _choose_cores(
        self, request: Request, placed: Sequence[Placement]
    ) -> tuple[list[list[int]], list[int]]:
        every = self._capacity.cores
        taken = Counter(core for each in placed for core in each.reserved_cores)
        users = Counter(core for each in placed for core in each.all_cores)
        by_load = sorted(every, key=lambda core: (taken[core], users[core]))
        counts = [math.ceil(container.cores) for container in request.containers]
        free = len(every) - len(taken)
        reserved = by_load[: min(sum(counts), max(free, math.ceil(request.cores)))]
        if sum(counts) > math.ceil(request.cores) and request.parallel > 1:
            # Rounding each container up must not take the room of the trials beside it.
            share = max(math.ceil(request.cores), len(every) // request.parallel)
            reserved = reserved[:share]
        cores = _deal(reserved, counts)
        if undecided := [index for index, count in enumerate(counts) if not count]:
            others = by_load[len(reserved) :] or by_load
            share = len(every) // request.parallel - len(reserved)
            pool = others[: max(1, min(share, free - len(reserved)))]
            each, extra = divmod(len(pool), len(undecided))
            sizes = [max(1, each + (index < extra)) for index in range(len(undecided))]
            for index, chosen in zip(undecided, _deal(pool, sizes), strict=True):
                cores[index] = chosen
        return cores, reserved


def _gpu_users(placed: Sequence[Placement]) -> Counter[str]:
    return Counter(gpu for each in placed for gpus in each.gpus for gpu in gpus)


def _deal(pool: Sequence[_T], counts: Sequence[int]) -> list[list[_T]]:
    """Take each of `counts` from the pool in turn, starting over when the pool runs out."""
    hands, dealt = [], 0
    for count in counts:
        size = min(count, len(pool))
        hands.append([pool[(dealt + index) % len(pool)] for index in range(size)])
        dealt += size
    return hands
