"""What every process does around its work: settings, telemetry, signals and an exit status."""

import asyncio
import gc
import resource
import signal
import sys
from collections.abc import Awaitable, Callable

import uvloop

from trimtab_core.errors import InvalidInputError, TrimtabError, WrongStateError
from trimtab_runtime.settings import AnySettings, load_settings
from trimtab_runtime.tasks import cancel_until_ended
from trimtab_runtime.telemetry import telemetry

# Each rank and subscriber has a connection, and the usual limit is 1,024 files.
_OPEN_FILES = 2**16


def run_process(
    name: str,
    settings_type: type[AnySettings],
    serve: Callable[[AnySettings, asyncio.Event], Awaitable[None]],
) -> None:
    """Run `serve` with an event that SIGTERM and SIGINT set.

    Exits with 2 for a bad setting, and with 1 if it cannot start.
    """

    async def serve_until_stopped(settings: AnySettings) -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        try:
            await serve(settings, stop)
        finally:
            # asyncio cancels what is left only once, which a NATS client that is reconnecting
            # can outlive.
            await cancel_until_ended(lambda: asyncio.all_tasks() - {asyncio.current_task()})

    try:
        settings = load_settings(settings_type, name, sys.argv[1:])
        settings.listening.check()
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
        with telemetry(name, settings.log_level, settings.log_format):
            gc.freeze()  # What was imported stays, so no collection need walk it.
            uvloop.run(serve_until_stopped(settings))
    except TrimtabError as error:
        print(f"{name}: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidInputError) else 1)


def cannot_listen(host: str, port: int, error: OSError) -> WrongStateError:
    return WrongStateError(
        f"cannot listen on {host}:{port} ({error.strerror}); choose another port"
    )
