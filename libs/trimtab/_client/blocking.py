"""Turns a client's async methods into blocking ones, on an event loop in a thread of its own."""

import asyncio
import functools
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator, Mapping
from typing import Any, ClassVar, Concatenate, ParamSpec, TypeVar

from trimtab._client.base import AsyncBase
from trimtab_core.errors import WrongStateError
from trimtab_core.tls import Tls

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Blocking = TypeVar("_Blocking", bound="BlockingBase")


class BlockingBase:
    _async_type: ClassVar[type[AsyncBase]]

    def __init__(
        self,
        *,
        addresses: Mapping[str, str] | None = None,
        token: str | None = None,
        tls: Tls | None = None,
    ) -> None:
        self._async = self._async_type(addresses=addresses, token=token, tls=tls)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=_serve, args=(self._loop, self._async), name="trimtab-client", daemon=True
        )
        self._thread.start()
        self._stop = weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop)

    def close(self) -> None:
        self._stop()
        self._thread.join()

    def __enter__(self: _Blocking) -> _Blocking:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _wait(self, work: Coroutine[Any, Any, _T]) -> _T:
        if not (self._stop.alive and self._thread.is_alive()):
            work.close()
            raise WrongStateError("this client is closed or was made before a fork; make a new one")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()


def blocking(
    method: Callable[Concatenate[Any, _P], Coroutine[Any, Any, _T]],
) -> Callable[Concatenate[BlockingBase, _P], _T]:
    @functools.wraps(method)
    def call(self: BlockingBase, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return self._wait(method(self._async, *args, **kwargs))

    return call


def blocking_iterator(
    method: Callable[Concatenate[Any, _P], AsyncGenerator[_T, None]],
) -> Callable[Concatenate[BlockingBase, _P], Iterator[_T]]:
    @functools.wraps(method)
    def call(self: BlockingBase, /, *args: _P.args, **kwargs: _P.kwargs) -> Iterator[_T]:
        # One task drives the whole stream, because grpclib ties a call to the task that began it.
        items: asyncio.Queue[_T] = asyncio.Queue(1)

        async def pump() -> None:
            async for item in method(self._async, *args, **kwargs):
                await items.put(item)

        async def start() -> asyncio.Task[None]:
            return asyncio.create_task(pump())

        async def take() -> list[_T]:
            getting = asyncio.create_task(items.get())
            await asyncio.wait([getting, pumping], return_when=asyncio.FIRST_COMPLETED)
            if getting.done() or not items.empty():
                return [await getting]
            getting.cancel()
            await pumping
            return []

        pumping = self._wait(start())
        try:
            while taken := self._wait(take()):
                yield taken[0]
        finally:
            if self._stop.alive:
                self._loop.call_soon_threadsafe(pumping.cancel)

    return call


def _serve(loop: asyncio.AbstractEventLoop, client: AsyncBase) -> None:
    async def clean_up() -> None:
        leftovers = asyncio.all_tasks() - {asyncio.current_task()}
        for task in leftovers:
            task.cancel()
        await asyncio.gather(*leftovers, return_exceptions=True)
        await loop.shutdown_asyncgens()
        await client.close()

    loop.run_forever()
    loop.run_until_complete(clean_up())
    loop.close()
