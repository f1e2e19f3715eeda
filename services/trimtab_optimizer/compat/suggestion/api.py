"""The two gRPC services. Requests and replies are the C runtime's messages, as they can be long."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from trimtab_optimizer.compat.suggestion import katib, morphling
from trimtab_optimizer.compat.suggestion.problem import Request
from trimtab_optimizer.compat.suggestion.workers import Worker
from trimtab_protos.api import suggestion as morphling_api
from trimtab_protos.api.v1 import beta1 as katib_api
from trimtab_protos.native import katib as katib_native
from trimtab_protos.native import morphling_suggestion as morphling_native
from trimtab_runtime.servers.tokens import Access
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
        service.rpc.add(api, Access.OPEN, native_requests=_METHODS, health_names=[health_name])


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

    async def get_suggestions(  # type: ignore[override]
        self, message: morphling_native.SamplingRequest
    ) -> morphling_native.SamplingResponse:
        read = partial(morphling.read_request, message)
        return await self._suggester.answer(read, morphling.reply)

    async def validate_algorithm_settings(  # type: ignore[override]
        self, message: morphling_native.SamplingValidationRequest
    ) -> morphling_native.SamplingValidationResponse:
        await self._suggester.check(partial(morphling.read_experiment, message))
        return morphling_native.SamplingValidationResponse()


class _KatibApi(katib_api.SuggestionBase):
    def __init__(self, suggester: _Suggester) -> None:
        self._suggester = suggester

    async def get_suggestions(  # type: ignore[override]
        self, message: katib_native.GetSuggestionsRequest
    ) -> katib_native.GetSuggestionsReply:
        return await self._suggester.answer(partial(katib.read_request, message), katib.reply)

    async def validate_algorithm_settings(  # type: ignore[override]
        self, message: katib_native.ValidateAlgorithmSettingsRequest
    ) -> katib_native.ValidateAlgorithmSettingsReply:
        await self._suggester.check(partial(katib.validate, message))
        return katib_native.ValidateAlgorithmSettingsReply()
