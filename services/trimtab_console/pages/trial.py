"""A trial's page, with the end of its log."""

import asyncio
import re
from contextlib import aclosing
from functools import partial

from trimtab_core.names import full_name
from trimtab_core.rpc.discovery import OPTIMIZER
from trimtab_present.pages.client import Fetcher, PageClient
from trimtab_present.pages.experiment import refresh_of
from trimtab_present.pages.render import Page, Query

_LOG_TAIL_BYTES = 2**17
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")


async def trial(fetcher: Fetcher, query: Query) -> Page:
    name = full_name(query.get("name", ""), "name")
    found, log = await asyncio.gather(
        fetcher.require(OPTIMIZER, lambda c: c.trial(name)),
        fetcher.ask(OPTIMIZER, partial(_log_tail, name)),
    )
    log = log or b""
    text = _TERMINAL_CODES.sub("", log[-_LOG_TAIL_BYTES:].decode(errors="replace"))
    # As on a terminal, a progress bar shows only what it last wrote.
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")]
    is_cut = len(log) > _LOG_TAIL_BYTES
    content = {"trial": found, "log": "\n".join(lines).rstrip(), "is_cut": is_cut}
    section = "benchmarks" if found.benchmark else "experiments"
    title = f"Trial {found.number} of {found.experiment}"
    return Page("trial", title, section, refresh_of(fetcher, found), content)


async def _log_tail(name: str, client: PageClient) -> bytes:
    """Returns one byte more than is shown, by which the caller knows that the log is longer."""
    tail = b""
    async with aclosing(client.trial_log(name)) as pieces:
        async for piece in pieces:
            tail = (tail + piece)[-_LOG_TAIL_BYTES - 1 :]
    return tail
