"""Runs a workload's containers in a Docker engine, on one network.

A container's name follows from its trial, and all stay until the trial is released. So a run
that is made again after a crash finds each container as far as it has come, and rereads its output.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from trimtab_core.errors import InvalidInputError
from trimtab_core.trials import TRIAL_VARIABLE
from trimtab_experiments.workload import Pod, Workload
from trimtab_optimizer.engine.runner import Observer, TrialFailedError, Usage
from trimtab_optimizer.runners.docker import specs
from trimtab_optimizer.runners.docker.container import StartedContainer
from trimtab_optimizer.runners.docker.engine import Engine
from trimtab_optimizer.runners.machine import ports
from trimtab_optimizer.runners.machine.allocation import Machine, Placement
from trimtab_optimizer.runners.machine.launches import expand
from trimtab_optimizer.runners.machine.sequence import Part, Run, check_has_containers, request_of

log = logging.getLogger(__name__)

Labels = Mapping[str, str]


class DockerRunner:
    def __init__(self, engine: Engine, machine: Machine, network: str) -> None:
        self._engine = engine
        self._machine = machine
        self._network = network
        # The experiment's uid and the name of each trial that may have containers.
        self._held: set[tuple[str, str]] = set()

    def check(self, workload: Workload) -> None:
        check_has_containers(workload, "Docker")
        if not all(container.image for container in workload.main.containers):
            raise InvalidInputError(
                "command: the Docker runner runs images, and a plain command has none; apply a "
                "manifest that names one, or tune with the services of `trimtab up`"
            )
        self._machine.check(request_of(workload))

    async def run(self, workload: Workload, observer: Observer) -> Usage:
        self.check(workload)
        trial = workload.experiment_uid, workload.trial
        self._held.add(trial)
        this_run = specs.labels_of(workload)
        await self._remove(
            specs.trial_labels(*trial), but=lambda labels: this_run.items() <= labels.items()
        )
        async with self._machine.place(request_of(workload)) as placement:
            observer.placed()
            for note in placement.excesses:
                observer.note(note)
            return await _Run(workload, observer, self._engine, self._network, placement).run()

    async def keep_only(
        self, experiment_uid: str, trials: Collection[str], epoch: int
    ) -> Mapping[str, int]:
        kept = await self._remove(
            {specs.EXPERIMENT_LABEL: experiment_uid},
            but=lambda labels: labels[specs.TRIAL_LABEL] in trials,
        )
        self._held |= {(experiment_uid, labels[specs.TRIAL_LABEL]) for labels in kept}
        return {labels[specs.TRIAL_LABEL]: int(labels[specs.RUN_LABEL]) for labels in kept}

    async def release(self, experiment_uid: str, trial: str) -> None:
        await self._remove(specs.trial_labels(experiment_uid, trial))
        self._held.discard((experiment_uid, trial))

    async def forget(self, experiment_uid: str) -> None:
        await self._remove({specs.EXPERIMENT_LABEL: experiment_uid})

    async def close(self) -> None:
        """A service that is told to stop may never be back, so it leaves nothing running."""
        await asyncio.gather(*(self.release(*trial) for trial in list(self._held)))
        await self._engine.close()

    async def _remove(
        self, labels: Labels, *, but: Callable[[Labels], bool] = lambda _: False
    ) -> list[Labels]:
        """Remove the containers that have these labels, and return the labels of those spared."""
        try:
            found = await self._engine.labels_by_name(labels)
            await asyncio.gather(*(self._engine.remove(n) for n in found if not but(found[n])))
        except TrialFailedError as error:
            # An engine that is down must not hold an experiment up.
            log.warning("containers may be left until their experiment is deleted: %s", error)
            return []
        return list(filter(but, found.values()))


@dataclass
class _Run(Run[StartedContainer]):
    # The engine reports a container's end only after it has taken its network and mounts apart.
    notice_seconds = 3.0

    engine: Engine
    network: str
    placement: Placement
    _service_host: str = ""

    async def has_begun(self, part: Part) -> bool:
        return bool(await self.engine.inspect(specs.container_name(self.workload, part)))

    @asynccontextmanager
    async def start(
        self, part: Part, beside: Sequence[StartedContainer]
    ) -> AsyncIterator[StartedContainer]:
        def on_lines(lines: bytes) -> None:
            self.observer.output(part.source, lines, from_main=part.is_main)

        for wish in part.container.cluster_only:
            self.observer.note(f"not provided or enforced on the Docker runner: {wish}")
        name = specs.container_name(self.workload, part)
        container = StartedContainer(self.engine, name, part, self._environment(part))
        found = await self.engine.inspect(name)
        if found is None:
            await self._create(container, part, beside)
        if found is None or found["State"]["Status"] == "created":
            await self.engine.start(name)
        following = asyncio.create_task(container.follow(on_lines, self.observer.using))
        try:
            yield container
        except TrialFailedError:
            # Another attempt may follow, and must not have this one beside it.
            if not container.ended.is_set():
                await self.engine.kill(name)
            raise
        finally:
            following.cancel()

    async def why_not_ready(self, pod: Pod, servers: Sequence[StartedContainer]) -> str | None:
        port = self.workload.service_port
        self._service_host = self._service_host or await self._address_of(servers[0])
        if not (self._service_host and await ports.is_open(self._service_host, port)):
            return f"it does not listen on port {port}, on all its addresses"
        for container, server in zip(pod.containers, servers, strict=True):
            probe = container.probe
            command = [expand(word, server.environment) for word in probe.command]
            if (probe.http_path and not await ports.answers(self._service_host, port, probe)) or (
                command and not await self.engine.succeeds(server.name, command)
            ):
                return "its readiness probe fails"
        return None

    def _environment(self, part: Part) -> dict[str, str]:
        given, port = {TRIAL_VARIABLE: self.workload.trial}, self.workload.service_port
        if self.workload.service:
            given["TRIMTAB_PORT"] = str(port)
            if part.is_main:
                given["ServiceName"] = f"{self._service_host}:{port}"
        return specs.environment_of(part, given)

    async def _create(
        self, container: StartedContainer, part: Part, beside: Sequence[StartedContainer]
    ) -> None:
        await self.engine.ensure_image(part.container.image)
        # A pod's containers share localhost. One that has ended has no network to share.
        shares = beside and await self._address_of(beside[0])
        config = specs.config_of(
            part,
            container.environment,
            labels=specs.labels_of(self.workload),
            network_mode=f"container:{beside[0].name}" if shares else self.network,
            gpus=self.placement.gpus[part.slot] if part.container.resources.gpus else (),
        )
        # If cancelled, the engine could finish this after the run's containers were removed.
        await _to_its_end(self.engine.create(container.name, config))

    async def _address_of(self, container: StartedContainer) -> str:
        """The container's IP address, which is empty unless it is running."""
        found = await self.engine.inspect(container.name) or {}
        networks = found.get("NetworkSettings", {}).get("Networks") or {}
        return next((each["IPAddress"] for each in networks.values()), "")


async def _to_its_end(work: Coroutine[Any, Any, None]) -> None:
    """Shield `work`, and let a cancellation take effect only once it is done."""
    task = asyncio.create_task(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise
