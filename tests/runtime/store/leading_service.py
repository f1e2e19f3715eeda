"""A service that does nothing but lead, and say so in the file `journal`."""

import asyncio
import os
from pathlib import Path

from trimtab_core.rpc.discovery import SWITCH
from trimtab_runtime.service import run
from trimtab_runtime.settings import ServiceSettings


async def note(what):
    with Path("journal").open("a") as journal:  # noqa: ASYNC230
        journal.write(f"{os.getpid()} {what}\n")


async def lead():
    await note("begins")
    try:
        await asyncio.Event().wait()
    finally:
        await note("ends")


def assemble(service):
    service.as_leader("work", lead)
    service.background("greeting", lambda: note("serves"))


run(SWITCH, ServiceSettings, assemble)
