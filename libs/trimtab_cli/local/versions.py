"""Asks each service for its version, and for those of the servers behind it."""

import asyncio
from contextlib import closing, suppress
from typing import Any

from trimtab_cli.local.suite import MONGODB, NATS
from trimtab_core.errors import TrimtabError
from trimtab_core.rpc.discovery import SERVICES, ServiceInfo, find_token
from trimtab_core.rpc.link import Link
from trimtab_protos.trimtab.operations.v1 import OperationsStub, Versions

_TIMEOUT_SECONDS = 3.0


def with_versions(status: dict[str, Any]) -> dict[str, Any]:
    """Gives each process a `version`, and the whole `versions`. None where it is not known."""
    processes = status["processes"]
    services = [each for each in SERVICES if each.name in processes]

    async def ask_all() -> list[Versions]:
        return await asyncio.gather(*map(_ask, services))

    answers = asyncio.run(ask_all())
    known = {
        MONGODB: ", ".join(sorted({each.mongodb for each in answers} - {""})),
        NATS: ", ".join(sorted({each.nats for each in answers} - {""})),
        **{each.name: answer.service for each, answer in zip(services, answers, strict=True)},
    }
    for name, process in processes.items():
        process["version"] = known.get(name, process.get("version")) or None
        known[name] = process["version"]
    return {**status, "versions": {name: each or None for name, each in known.items()}}


async def _ask(service: ServiceInfo) -> Versions:
    with (
        suppress(TrimtabError),
        closing(Link(service, lambda: find_token("admin"))) as link,
        link.call(OperationsStub, timeout=_TIMEOUT_SECONDS) as operations,
    ):
        return await operations.get_versions()
    return Versions()
