"""Gets a command to the services, starting the local ones if there are no others."""

import os
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trimtab
from trimtab_cli.notices import tell
from trimtab_core import slurm
from trimtab_core.errors import UnavailableError
from trimtab_core.home import Home
from trimtab_core.rpc.discovery import is_configured

_T = TypeVar("_T")


def ensure_services(seconds: float | None = None) -> None:
    home = Home.find()
    if is_configured() or (home.state() or {}).get("phase") == "ready":
        return
    from trimtab_cli.local import control
    from trimtab_cli.local.ports import PortChoice

    if not home.is_up():
        if slurm.is_on_a_node(os.environ):
            # Every node would start some on the one shared home, and they would end with the job.
            raise UnavailableError(
                "no services are running, and a Slurm job starts none; set TRIMTAB_HOST, or run "
                "`TRIMTAB_SHARE=$(hostname) trimtab up --detach` on the login node"
            )
        tell("starting the local services; `trimtab down` stops them")
    control.start_detached(home, PortChoice.PREFER_DEFAULT, seconds)


def connect() -> "trimtab.Client":
    ensure_services()
    return trimtab.Client()


def ask_within(seconds: float, ask: Callable[["trimtab.AsyncClient"], Awaitable[_T]]) -> _T:
    """Makes one call, and starts no service. Raises `TimeoutError` after `seconds`."""
    import asyncio

    async def call() -> _T:
        async with trimtab.AsyncClient() as client:
            return await asyncio.wait_for(ask(client), seconds)

    return asyncio.run(call())
