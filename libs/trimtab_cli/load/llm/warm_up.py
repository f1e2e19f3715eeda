"""Before any load: wait for the server, and learn its model, its fields and how it counts."""

import asyncio
from time import perf_counter

from trimtab_cli.load.llm.client import Client
from trimtab_cli.load.llm.prompts import Prompt, Prompts, RandomPrompts, random_text
from trimtab_cli.load.llm.reply import Reply
from trimtab_cli.output import note
from trimtab_core.errors import InvalidInputError, UnavailableError
from trimtab_core.units import format_seconds

_PROBE_WORDS = 8
_PROBE_OUTPUT_TOKENS = 4
_RETRY_SECONDS = 0.25
_TRIES = 5
# No reply at all, or what a server or its proxy says while the model loads.
_NOT_READY = (0, 425, 429, 502, 503, 504)
_REFUSED = (400, 422)
_CURES = {
    **dict.fromkeys(_REFUSED, "check --model, --endpoint, --body and the lengths"),
    404: "check the URL, --model and --endpoint",
}


def probe() -> Prompt:
    return Prompt(random_text(_PROBE_WORDS), _PROBE_OUTPUT_TOKENS)


class WarmUp:
    def __init__(self, client: Client, wait: float) -> None:
        self._client, self._endpoint = client, client.endpoint
        self._wait = wait
        self._give_up = perf_counter() + wait
        self._failures = 0
        self._is_waiting = False

    async def run(self, prompts: Prompts) -> None:
        endpoint = self._endpoint
        if not endpoint.model:
            endpoint.model = await self._only_model()
        if isinstance(prompts, RandomPrompts):
            endpoint.optional["ignore_eos"] = True
        first = await self._ask(probe(), may_give_way=True)
        if isinstance(prompts, RandomPrompts):
            if first.prompt_tokens:
                await self._calibrate(prompts, first.prompt_tokens)
            # This leaves the shared prefix in the server's cache.
            if prompts.shared_prefix:
                await self._ask(Prompt(prompts.prompt(0).content, _PROBE_OUTPUT_TOKENS))

    async def _calibrate(self, prompts: RandomPrompts, probe_tokens: int) -> None:
        short = (_PROBE_WORDS, probe_tokens)
        # The first guess counts the template as if it were words, so it cannot be too long.
        words = prompts.prompt_tokens * _PROBE_WORDS // max(probe_tokens, _PROBE_WORDS)
        for _ in range(2):
            words = max(words, 2 * _PROBE_WORDS)
            reply = await self._ask(Prompt(random_text(words), _PROBE_OUTPUT_TOKENS))
            prompts.calibrate(short, (words, reply.prompt_tokens))
            words = prompts.words_for(prompts.prompt_tokens)

    async def _only_model(self) -> str:
        while True:
            reply = Reply(perf_counter())
            models = await self._client.models(reply)
            if len(models) == 1:
                return models[0]
            if models:
                listed = self._endpoint.masked(", ".join(models))
                raise InvalidInputError(f"--model: name the model; the server lists {listed}")
            if not reply.error or reply.status in (404, 405):
                raise InvalidInputError(
                    f"URL: no model is listed there ({reply.error or 'no list in the reply'}); "
                    "give the server's root, or name the model with --model"
                )
            await self._retry_after(reply)

    async def _ask(self, prompt: Prompt, *, may_give_way: bool = False) -> Reply:
        while True:
            reply = Reply(perf_counter())
            await self._client.send(self._endpoint.body(prompt), reply)
            if not reply.error:
                self._failures = 0
                return reply
            is_refused = reply.status in _REFUSED
            if not (may_give_way and is_refused and self._endpoint.give_way(reply.detail)):
                await self._retry_after(reply)

    async def _retry_after(self, reply: Reply) -> None:
        """Pause before another try, or raise if no later one will do better."""
        problem = f"{self._endpoint.target}: {self._endpoint.failure(reply)}"
        cures = _CURES | dict.fromkeys((401, 403), self._endpoint.key_cure)
        if reply.status in cures:
            raise UnavailableError(f"{problem}; {cures[reply.status]}")
        if reply.status not in _NOT_READY or reply.error.startswith(("TLS", "malformed")):
            self._failures += 1
            if self._failures >= _TRIES:
                raise UnavailableError(f"{problem}; check the URL and the server's log")
        elif perf_counter() >= self._give_up:
            raise UnavailableError(
                f"{problem}; check the URL, or allow the server more time with --wait and --timeout"
            )
        elif not self._is_waiting:
            self._is_waiting = True
            note(f"{reply.error}; waiting up to {format_seconds(self._wait)} for the server")
        await asyncio.sleep(_RETRY_SECONDS)
