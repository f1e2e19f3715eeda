"""Turns what a runner says of a trial's containers into the data of trial.usage."""

import asyncio
import time

from trimtab_core.usage.gpus import read_gpus
from trimtab_optimizer.engine.runner import ContainerUse
from trimtab_protos.trimtab.optimizer.v1 import TrialContainer, TrialGpu, TrialRequest

# Most short trials are over before the first event, and publish none.
FIRST_SECONDS = 2.0
EVERY_SECONDS = 10.0


class UsageLog:
    def __init__(self) -> None:
        # For each container: when it was read, and the reading.
        self._latest: dict[str, tuple[float, ContainerUse]] = {}
        self._reported: dict[str, tuple[float, ContainerUse]] = {}

    def add(self, use: ContainerUse) -> None:
        self._latest[use.name] = reading = time.monotonic(), use
        before = self._reported.get(use.name)
        cpu_before = before[1].cpu_seconds if before else None
        # Less CPU time than before means that the container has restarted.
        if cpu_before is None or (use.cpu_seconds or 0) < cpu_before:
            self._reported[use.name] = reading

    def clear(self) -> None:
        self._latest, self._reported = {}, {}

    async def containers(self) -> list[TrialContainer]:
        """The containers' latest readings, with their CPU use since the last call."""
        before, latest = self._reported, dict(self._latest)
        self._reported = dict(latest)
        containers = []
        for name, (now, use) in latest.items():
            then, earlier = before[name]
            container = TrialContainer(name, use.host, use.runtime_id, None, use.memory_bytes)
            asked = use.requested
            container.requested = TrialRequest(asked.cores, asked.memory_bytes, asked.gpus or 0)
            if use.cpu_seconds is not None and earlier.cpu_seconds is not None and now > then:
                container.cpu_cores = (use.cpu_seconds - earlier.cpu_seconds) / (now - then)
            if use.pids:
                gpus = await asyncio.to_thread(read_gpus, use.pids)
                container.gpus = [TrialGpu(g.uuid, g.memory_bytes, g.busy) for g in gpus]
            containers.append(container)
        return containers
