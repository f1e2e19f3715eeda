"""Advice on a job's resources, and the plans that DLRover jobs were given."""

from collections.abc import Sequence

from trimtab._client.base import AsyncBase, read_pages
from trimtab_core.errors import InvalidInputError
from trimtab_core.rpc.discovery import BRAIN
from trimtab_core.rpc.reporter import recordable_command
from trimtab_protos.trimtab.brain import v1 as api


class AsyncAdvice(AsyncBase):
    async def advise(
        self,
        job: str,
        *,
        command: Sequence[str] = (),
        max_memory_bytes: int = 0,
        max_cpu_cores: float = 0,
    ) -> api.Advice:
        """What each launcher of the job's next run should ask for, and why. A cap of 0 is none.

        `command` is the words that it will run; runs of other commands are weaker evidence.
        Raises `NotFoundError` for a job that has never run. Until a run has shown the job's need,
        `memory_bytes` and `cpu_cores` are None.
        """
        if isinstance(command, str):
            raise InvalidInputError("command: give a list of words, as `shlex.split` makes")
        caps = api.Caps(memory_bytes=int(max_memory_bytes), cpu_cores=max_cpu_cores)
        request = api.AdviseRequest(job=job, caps=caps, command=recordable_command(command))
        with self._links[BRAIN].call(api.AdvisorStub) as brain:
            return await brain.advise(request)

    async def advise_all(self, limit: int | None = None) -> list[api.Advice]:
        """Advice for every job, or the first `limit`, the most wasteful first; without evidence."""
        request = api.ListAdviceRequest(page_size=min(limit or 0, 100))
        with self._links[BRAIN].call(api.AdvisorStub) as brain:
            return await read_pages(brain.list_advice, request, lambda page: page.advice, limit)

    async def plans(self, run_id: str) -> list[api.Plan]:
        """The last 500 plans that DLRover's `optimize` gave a run, with reasons, newest first."""
        with self._links[BRAIN].call(api.AdvisorStub) as brain:
            return (await brain.list_plans(api.ListPlansRequest(run_id=run_id))).plans
