"""The two gRPC services. Requests and replies are the C runtime's messages, as they can be long."""

from collections.abc import Callable
from typing import Any

from trimtab_core.messages import NativeMessage, native
from trimtab_optimizer.compat.suggestion import katib, morphling
from trimtab_search.search import suggest
from trimtab_optimizer.compat.suggestion.problem import Problem
from trimtab_optimizer.compat.suggestion.workers import Worker
from trimtab_protos.api import suggestion as morphling_api
from trimtab_protos.api.v1 import beta1 as katib_api
from trimtab_runtime.service import Service
from trimtab_runtime.tokens import Access

_METHODS = ("GetSuggestions", "ValidateAlgorithmSettings")
# Half of what both controllers allow for a call.
_SEARCH_SECONDS = 30.0
_QUEUE_LENGTH = 64

_Pairs = list[tuple[str, str]]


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

    async def check(self, read: Callable[[NativeMessage], object], request: NativeMessage) -> None:
        await self._quick.run(lambda _: read(request))

    async def answer(
        self,
        read: Callable[[NativeMessage], Problem],
        request: NativeMessage,
        write: Callable[[list[_Pairs]], NativeMessage],
    ) -> NativeMessage:
        problem = await self._quick.run(lambda _: read(request))

        def reply(out_of_time: Callable[[], bool]) -> NativeMessage:
            names = problem.space.names
            return write([list(zip(names, p, strict=True)) for p in suggest(problem, out_of_time)])

        return await (self._learning if problem.settings.algorithm.learns else self._quick).run(
            reply
        )

    async def close(self) -> None:
        await self._quick.close()
        await self._learning.close()


class _MorphlingApi(morphling_api.SuggestionBase):
    def __init__(self, suggester: _Suggester) -> None:
        self._suggester = suggester

    async def get_suggestions(self, message: NativeMessage) -> NativeMessage:
        return await self._suggester.answer(morphling.read_problem, message, self._reply)

    async def validate_algorithm_settings(
        self, message: NativeMessage
    ) -> morphling_api.SamplingValidationResponse:
        await self._suggester.check(morphling.read_experiment, message)
        return morphling_api.SamplingValidationResponse()

    @staticmethod
    def _reply(points: list[_Pairs]) -> NativeMessage:
        sets = [{"key_values": [{"key": n, "value": v} for n, v in pairs]} for pairs in points]
        return native(morphling_api.SamplingResponse)(assignments_set=sets)


class _KatibApi(katib_api.SuggestionBase):
    def __init__(self, suggester: _Suggester) -> None:
        self._suggester = suggester

    async def get_suggestions(self, message: NativeMessage) -> NativeMessage:
        return await self._suggester.answer(katib.read_problem, message, self._reply)

    async def validate_algorithm_settings(
        self, message: NativeMessage
    ) -> katib_api.ValidateAlgorithmSettingsReply:
        await self._suggester.check(katib.validate, message)
        return katib_api.ValidateAlgorithmSettingsReply()

    @staticmethod
    def _reply(points: list[_Pairs]) -> NativeMessage:
        sets = [{"assignments": [{"name": n, "value": v} for n, v in pairs]} for pairs in points]
        return native(katib_api.GetSuggestionsReply)(parameter_assignments=sets)
