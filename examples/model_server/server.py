"""A small HTTP model server, with settings that are worth tuning.

It classifies text with a residual network in NumPy. The weights are seeded random numbers, so the
labels mean nothing, but the arithmetic, the batching and the memory are real.

    python examples/model_server/server.py
    curl -d 'some text' http://127.0.0.1:8500/

A request to `/` or `/predict`, with any method, classifies its body. `/healthz` shows the settings.
The port opens only when the model is loaded. Settings are variables, named as an experiment's `env`
parameters arrive (`batch_size` becomes BATCH_SIZE):

    MODEL           small (default), medium or large: one design at three depths
    THREADS         workers, default 1. Each uses one core and holds its own copy of the weights:
                    32, 48 or 64 MiB, on top of about 60 MiB for the process
    BATCH_SIZE      requests to a batch, default 4. As in an engine compiled for one shape, a batch
                    costs the same however full it is: larger ones are more efficient, and slower
    BATCH_WAIT_MS   how long a free worker waits for a batch to fill, default 2
    TRIMTAB_PORT    default 8500
    LISTEN_HOST     default 127.0.0.1; 0.0.0.0 in a container
"""

import asyncio
import os
import sys
import zlib
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass

import numpy as np
from aiohttp import web
from threadpoolctl import threadpool_limits

DEPTHS = {"small": 8, "medium": 12, "large": 16}
WIDTH = 1024
VOCABULARY = 512
TOKENS = 6
LABELS = 10
QUEUE_LENGTH = 1024


@dataclass(frozen=True)
class Settings:
    model: str
    threads: int
    batch_size: int
    batch_wait_ms: int

    @classmethod
    def from_environment(cls) -> "Settings":
        model = os.environ.get("MODEL") or "small"
        if model not in DEPTHS:
            raise ValueError(f"MODEL: {model!r} is unknown; choose from {', '.join(DEPTHS)}")
        return cls(
            model,
            threads=whole_number("THREADS", 1, range(1, 65)),
            batch_size=whole_number("BATCH_SIZE", 4, range(1, 1025)),
            batch_wait_ms=whole_number("BATCH_WAIT_MS", 2, range(10_001)),
        )


def whole_number(variable: str, default: int, allowed: range) -> int:
    text = os.environ.get(variable, "").strip() or str(default)
    if not text.isdecimal() or int(text) not in allowed:
        raise ValueError(
            f"{variable}: {text!r} must be a whole number from {allowed[0]} to {allowed[-1]}"
        )
    return int(text)


class Model:
    """One copy of the network and its buffers, for one thread at a time."""

    def __init__(self, depth: int, batch_size: int) -> None:
        rng = np.random.default_rng(0)

        def weights(rows: int, columns: int) -> np.ndarray:
            matrix = rng.random((rows, columns), dtype=np.float32)
            matrix -= 0.5
            matrix *= 2 / rows**0.5
            return matrix

        self._embedding = weights(VOCABULARY, WIDTH)
        self._layers = [weights(WIDTH, WIDTH) for _ in range(depth)]
        self._head = weights(WIDTH, LABELS)
        self._tokens = np.zeros((batch_size, TOKENS), dtype=np.intp)
        self._update = np.zeros((batch_size * TOKENS, WIDTH), dtype=np.float32)

    def classify(self, texts: list[bytes]) -> list[int]:
        self._tokens.fill(0)
        for row, text in zip(self._tokens, texts, strict=False):
            words = text.split(maxsplit=TOKENS)[:TOKENS]
            row[: len(words)] = [zlib.crc32(word) % VOCABULARY for word in words]
        state = self._embedding[self._tokens.ravel()]
        for layer in self._layers:
            np.matmul(state, layer, out=self._update)
            state += np.tanh(self._update, out=self._update)
        scores = state.reshape(-1, TOKENS, WIDTH).mean(axis=1) @ self._head
        return [int(label) for label in scores[: len(texts)].argmax(axis=1)]


class Server:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._models = [
            Model(DEPTHS[settings.model], settings.batch_size) for _ in range(settings.threads)
        ]
        self._queue: asyncio.Queue[tuple[bytes, asyncio.Future[int]]] = asyncio.Queue(QUEUE_LENGTH)
        # Free workers take turns, or each would start on a nearly empty batch.
        self._filling = asyncio.Lock()

    async def predict(self, request: web.Request) -> web.Response:
        label: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        try:
            self._queue.put_nowait((await request.read(), label))
        except asyncio.QueueFull:
            return web.json_response({"error": "overloaded"}, status=503)
        return web.json_response({"label": await label})

    async def health(self, request: web.Request) -> web.Response:
        return web.json_response(asdict(self._settings))

    async def workers(self, app: web.Application) -> AsyncIterator[None]:
        with ThreadPoolExecutor(len(self._models)) as threads:
            tasks = [asyncio.create_task(self._work(model, threads)) for model in self._models]
            yield
            for task in tasks:
                task.cancel()

    async def _work(self, model: Model, threads: ThreadPoolExecutor) -> None:
        loop = asyncio.get_running_loop()
        while True:
            batch = await self._next_batch()
            labels = await loop.run_in_executor(threads, model.classify, [t for t, _ in batch])
            for (_, answer), label in zip(batch, labels, strict=True):
                if not answer.cancelled():
                    answer.set_result(label)

    async def _next_batch(self) -> list[tuple[bytes, asyncio.Future[int]]]:
        async with self._filling:
            batch = [await self._queue.get()]
            with suppress(TimeoutError):
                async with asyncio.timeout(self._settings.batch_wait_ms / 1000):
                    while len(batch) < self._settings.batch_size:
                        batch.append(await self._queue.get())
            return batch


def main() -> None:
    try:
        settings = Settings.from_environment()
        port = whole_number("TRIMTAB_PORT", 8500, range(1, 2**16))
    except ValueError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    threadpool_limits(1)
    server = Server(settings)
    app = web.Application()
    app.cleanup_ctx.append(server.workers)
    app.router.add_route("*", "/", server.predict)
    app.router.add_route("*", "/predict", server.predict)
    app.router.add_get("/healthz", server.health)
    host = os.environ.get("LISTEN_HOST") or "127.0.0.1"
    print(f"starting {settings.model} on {host}:{port}", flush=True)
    try:
        web.run_app(
            app, host=host, port=port, backlog=2048, access_log=None, print=None, shutdown_timeout=1
        )
    except OSError as error:
        sys.exit(f"cannot listen on {host}:{port} ({error.strerror}); set TRIMTAB_PORT")


if __name__ == "__main__":
    main()
