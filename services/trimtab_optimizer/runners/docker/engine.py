"""The Docker engine. This is the only module that imports the driver.

Any call may raise `TrialFailedError`.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import aiodocker
import aiohttp
from aiodocker.containers import DockerContainer

from trimtab_experiments.states import Reason
from trimtab_optimizer.engine.runner import TrialFailedError

Details = dict[str, Any]

_NOT_FOUND = 404
_CONFLICT = 409
# The driver's own status for an engine that does not answer.
_UNREACHABLE = 900
_POLL_SECONDS = 0.05


class Engine:
    """Connects at the first call. Containers are given by name."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._host_name = ""

    @cached_property
    def _docker(self) -> aiodocker.Docker:
        return aiodocker.Docker(self._url)

    async def close(self) -> None:
        await self._docker.close()

    async def host_name(self) -> str:
        with self._calling():
            self._host_name = self._host_name or (await self._docker.system.info())["Name"]
        return self._host_name

    async def inspect(self, name: str) -> Details | None:
        with self._calling(), _ignoring(_NOT_FOUND):
            return await self._container(name).show()
        return None

    async def labels_by_name(self, labels: Mapping[str, str]) -> dict[str, dict[str, str]]:
        """Every container that has these labels, running or not."""
        chosen = json.dumps({"label": [f"{key}={value}" for key, value in labels.items()]})
        with self._calling():
            found = await self._docker.containers.list(all=True, filters=chosen)
        return {each["Names"][0].removeprefix("/"): each["Labels"] for each in found}

    async def ensure_image(self, image: str) -> None:
        """Pull the image, unless the engine has it."""
        with self._calling(Reason.ERR_IMAGE_PULL, f"cannot pull the image {image}"):
            with _ignoring(_NOT_FOUND):
                await self._docker.images.inspect(image)
                return
            await self._docker.images.pull(image)

    async def create(self, name: str, config: Details) -> None:
        with self._calling(Reason.START_ERROR, "cannot create its container"):
            await self._docker.containers.create(config, name=name)

    async def start(self, name: str) -> None:
        with self._calling(Reason.START_ERROR, "cannot start its container"):
            await self._container(name).start()

    async def wait(self, name: str) -> Details:
        """Returns the container's state once it has ended."""
        with self._calling():
            await self._container(name).wait()
            return dict((await self._container(name).show())["State"])

    async def output(self, name: str, *, errors: bool) -> AsyncIterator[str]:
        """One of the container's two streams, from its start until its end."""
        with self._calling():
            stream = self._container(name).log(stdout=not errors, stderr=errors, follow=True)
            async for text in stream:
                yield text

    async def readings(self, name: str) -> AsyncIterator[Details]:
        """The container's use of the machine, about once a second."""
        with self._calling():
            async for reading in self._container(name).stats():
                yield reading

    async def succeeds(self, name: str, command: Sequence[str]) -> bool:
        """Whether a command succeeds inside the container. False if the container has ended."""
        with self._calling(), _ignoring(_CONFLICT):
            execution = await self._container(name).exec(command, stdout=False, stderr=False)
            await execution.start(detach=True)
            while (status := (await execution.inspect())["ExitCode"]) is None:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)
            return bool(status == 0)
        return False

    async def kill(self, name: str) -> None:
        with self._calling(), _ignoring(_NOT_FOUND, _CONFLICT):
            await self._container(name).kill()

    async def remove(self, name: str) -> None:
        """Kill the container, and remove it with its anonymous volumes."""
        with self._calling(), _ignoring(_NOT_FOUND, _CONFLICT):
            await self._container(name).delete(force=True, v=True)

    def _container(self, name: str) -> DockerContainer:
        return self._docker.containers.container(name)

    @contextmanager
    def _calling(
        self, reason: Reason = Reason.ENGINE_ERROR, what: str = "the Docker engine refused"
    ) -> Iterator[None]:
        try:
            yield
        except (aiodocker.DockerError, aiohttp.ClientError, OSError) as error:
            if isinstance(error, aiodocker.DockerError) and error.status != _UNREACHABLE:
                raise TrialFailedError(reason, f"{what}: {error.message[:300]}") from error
            raise TrialFailedError(
                Reason.ENGINE_ERROR,
                f"the Docker engine at {self._url} does not answer; check that it runs, and that "
                "optimizer-service is in the group of its socket",
            ) from error


@contextmanager
def _ignoring(*statuses: int) -> Iterator[None]:
    try:
        yield
    except aiodocker.DockerError as error:
        if error.status not in statuses:
            raise
