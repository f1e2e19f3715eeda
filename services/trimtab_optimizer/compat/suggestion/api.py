"""The two gRPC services. Requests and replies are the C runtime's messages, as they can be long."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from trimtab_core.errors import OverloadedError
from trimtab_optimizer.compat.suggestion import katib, morphling
from trimtab_optimizer.compat.suggestion.problem import Request
from trimtab_protos.api import suggestion as morphling_api
from trimtab_protos.api.v1 import beta1 as katib_api
from trimtab_protos.native import katib as katib_native
from trimtab_protos.native import morphling_suggestion as morphling_native
from trimtab_runtime.access import Access, allow
from trimtab_runtime.service import Service

_METHODS = ("GetSuggestions", "ValidateAlgorithmSettings")
# Half of what both controllers allow for a call.
_SEARCH_SECONDS = 30.0
_QUEUE_LENGTH = 64

_Reply = TypeVar("_Reply")


def serve(service: Service[Any]) -> None:
    """Add both APIs to a service, under the health names that their controllers probe."""
    suggester = _Suggester()
    service.on_stop(suggester.close)
    for api, health_name in (
        (_MorphlingApi(suggester), "algorithm.probe"),
        (_KatibApi(suggester), "manager.v1beta1.Suggestion"),
    ):
        service.rpc.add(api, native_requests=_METHODS, health_names=[health_name])


class Worker:
    """Keeps the event loop free, on one thread: more would only compete for the interpreter."""

    def __init__(self, name: str, *, queue_length: int, seconds: float) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=name)
        self._places = threading.BoundedSemaphore(queue_length)
        self._seconds = seconds

    async def run(self, work: Callable[[Callable[[], bool]], _Reply]) -> _Reply:
        """`work` gets a function that says when to hurry: time is up, or the caller has left."""
        if not self._places.acquire(blocking=False):
            raise OverloadedError("too many requests for suggestions are waiting; try again")
        abandoned = threading.Event()
        deadline = time.monotonic() + self._seconds
        task = self._thread.submit(work, lambda: abandoned.is_set() or time.monotonic() > deadline)
        task.add_done_callback(lambda _: self._places.release())
        try:
            return await asyncio.wrap_future(task)
        finally:
            abandoned.set()

    async def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


class _Suggester:
    def __init__(self) -> None:
        # Apart, so that a refusal or a grid never waits for someone else's model.
        self._quick, self._learning = (
            Worker(name, queue_length=_QUEUE_LENGTH, seconds=_SEARCH_SECONDS)
            for name in ("suggestion-quick", "suggestion-learning")
        )

    async def check(self, read: Callable[[], object]) -> None:
        await self._quick.run(lambda _: read())

    async def answer(
        self, read: Callable[[], Request], write: Callable[[list[dict[str, str]]], _Reply]
    ) -> _Reply:
        request = await self._quick.run(lambda _: read())
        worker = self._learning if request.settings.algorithm.learns else self._quick
        return await worker.run(lambda out_of_time: write(request.answer(out_of_time)))

    async def close(self) -> None:
        await self._quick.close()
        await self._learning.close()


class _MorphlingApi(morphling_api.SuggestionBase):
    def __init__(self, suggester: _Suggester) -> None:
        self._suggester = suggester

    @allow(Access.TRAINER, scoped=True, tokenless=True)
    async def get_suggestions(  # type: ignore[override]
        self, message: morphling_native.SamplingRequest
    ) -> morphling_native.SamplingResponse:
        read = partial(morphling.read_request, message)
        return await self._suggester.answer(read, morphling.reply)

    @allow(Access.TRAINER, scoped=True, tokenless=True)
    async def validate_algorithm_settings(  # type: ignore[override]
        self, message: morphling_native.SamplingValidationRequest
    ) -> morphling_native.SamplingValidationResponse:
        await self._suggester.check(partial(morphling.read_experiment, message))
        return morphling_native.SamplingValidationResponse()


class _KatibApi(katib_api.SuggestionBase):
    def __init__(self, suggester: _Suggester) -> None:
        self._suggester = suggester

    @allow(Access.TRAINER, scoped=True, tokenless=True)
    async def get_suggestions(  # type: ignore[override]
        self, message: katib_native.GetSuggestionsRequest
    ) -> katib_native.GetSuggestionsReply:
        return await self._suggester.answer(partial(katib.read_request, message), katib.reply)

    @allow(Access.TRAINER, scoped=True, tokenless=True)
    async def validate_algorithm_settings(  # type: ignore[override]
        self, message: katib_native.ValidateAlgorithmSettingsRequest
    ) -> katib_native.ValidateAlgorithmSettingsReply:
        await self._suggester.check(partial(katib.validate, message))
        return katib_native.ValidateAlgorithmSettingsReply()
