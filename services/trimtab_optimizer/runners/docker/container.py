"""One started container: its output, its use of the machine and its end."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from trimtab_core.units import format_bytes
from trimtab_experiments.states import Reason
from trimtab_optimizer.engine.runner import ContainerUse, TrialFailedError, Usage
from trimtab_optimizer.runners.docker.engine import Details, Engine
from trimtab_optimizer.runners.machine.lines import Lines, Streams
from trimtab_optimizer.runners.machine.sequence import Part


class StartedContainer:
    """Its state is filled in by `follow`, which may begin long after the container did."""

    def __init__(
        self, engine: Engine, name: str, part: Part, environment: Mapping[str, str]
    ) -> None:
        self.name = name
        self.label = part.label
        self.environment = environment
        self.ended = asyncio.Event()
        self.usage = Usage()
        self._engine = engine
        self._use = ContainerUse(part.name, requested=part.container.resources)
        self._memory_limit = part.container.resources.memory_limit_bytes
        self._failure: TrialFailedError | None = None

    def failure(self) -> TrialFailedError | None:
        return self._failure

    async def follow(
        self, on_lines: Callable[[bytes], None], on_use: Callable[[ContainerUse], None]
    ) -> None:
        streams = Streams(on_lines)
        measuring = asyncio.create_task(self._measure(on_use))
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._read(streams.output, errors=False))
                tasks.create_task(self._read(streams.errors, errors=True))
                waiting = tasks.create_task(self._engine.wait(self.name))
            self._conclude(waiting.result(), streams.last_words)
        except* TrialFailedError as failures:
            self._failure = next(e for e in failures.exceptions if isinstance(e, TrialFailedError))
        finally:
            measuring.cancel()
        on_use(replace(self._use, memory_bytes=0))
        self.ended.set()

    async def _read(self, lines: Lines, *, errors: bool) -> None:
        async for text in self._engine.output(self.name, errors=errors):
            lines.add(text.encode())
        lines.end()

    async def _measure(self, on_use: Callable[[ContainerUse], None]) -> None:
        with suppress(TrialFailedError):
            details = await self._engine.inspect(self.name) or {}
            host = await self._engine.host_name()
            self._use = replace(self._use, host=host, runtime_id=details.get("Id", ""))
            on_use(self._use)
            async for reading in self._engine.readings(self.name):
                cpu = reading.get("cpu_stats", {}).get("cpu_usage", {})
                # The readings of a container that has ended are all zero.
                cpu_seconds = max(self.usage.cpu_seconds, cpu.get("total_usage", 0) / 1e9)
                memory = unreclaimable_bytes(reading)
                peak = max(self.usage.memory_peak_bytes, memory)
                self.usage = replace(self.usage, cpu_seconds=cpu_seconds, memory_peak_bytes=peak)
                self._use = replace(self._use, cpu_seconds=cpu_seconds, memory_bytes=memory)
                on_use(self._use)

    def _conclude(self, state: Details, last_words: str) -> None:
        start, end = (datetime.fromisoformat(state[key]) for key in ("StartedAt", "FinishedAt"))
        self.usage = replace(self.usage, seconds=max(0.0, (end - start).total_seconds()))
        if state["OOMKilled"]:
            message = f"the kernel killed {self.label} for lack of memory"
            if self._memory_limit:
                limit = format_bytes(self._memory_limit)
                message = f"{self.label} went over its memory limit of {limit}"
            self._failure = TrialFailedError(Reason.OOM_KILLED, message)
        elif status := state["ExitCode"]:
            self._failure = TrialFailedError(
                Reason.ERROR, f"{self.label} exited with status {status}{last_words}"
            )


def unreclaimable_bytes(reading: Details) -> int:
    """Its memory without the caches that the kernel would drop, under either cgroup version.

    Shared memory stays in: the kernel lists it with anonymous memory, and not with the files.
    """
    memory = reading.get("memory_stats", {})
    details = memory.get("stats", {})
    caches = ("inactive_file", "active_file", "slab_reclaimable")
    droppable = sum(details.get(f"total_{name}", details.get(name, 0)) for name in caches)
    return max(0, int(memory.get("usage", 0) - droppable))
