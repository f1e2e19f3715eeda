from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from trimtab_cli.connect import ensure_services
from trimtab_cli.output import JsonOption, print_json, print_table
from trimtab_core.units import format_bytes

if TYPE_CHECKING:
    from trimtab_protos.trimtab.operations.v1 import BoundedUse

app = typer.Typer()

_NAMESPACES_SHOWN = 3


@app.command(epilog="Example: trimtab disk --namespaces")
def disk(
    namespaces: Annotated[
        bool,
        typer.Option("--namespaces", help="Also measure each namespace, which reads everything."),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Show how near the events, steps, profiles and logs are to their bounds of size."""
    import asyncio

    ensure_services()
    uses = sorted(asyncio.run(_uses(namespaces)), key=lambda use: (-use.used_bytes, use.name))
    if as_json:
        print_json(uses)
        return
    headings = ("STORED IN", ">USED", ">BOUND", *["LARGEST NAMESPACES"] * namespaces)
    print_table(headings, (_row(use)[: len(headings)] for use in uses))


async def _uses(by_namespace: bool) -> "list[BoundedUse]":
    from trimtab_core.rpc.discovery import SERVICES, find_token
    from trimtab_core.rpc.link import DEFAULT_TIMEOUT_SECONDS, Link
    from trimtab_protos.trimtab.operations.v1 import GetDiskUseRequest, OperationsStub

    # Every service gives the one stream.
    by_name: dict[str, BoundedUse] = {}
    timeout = None if by_namespace else DEFAULT_TIMEOUT_SECONDS
    for service in SERVICES:
        with (
            closing(Link(service, lambda: find_token("admin"))) as link,
            link.call(OperationsStub, timeout=timeout) as stub,
        ):
            found = await stub.get_disk_use(GetDiskUseRequest(by_namespace))
        by_name |= {use.name: use for use in found.uses}
    return list(by_name.values())


def _row(use: "BoundedUse") -> tuple[str, ...]:
    largest = sorted(use.bytes_by_namespace.items(), key=lambda each: -each[1])[:_NAMESPACES_SHOWN]
    shares = ", ".join(f"{namespace} {format_bytes(size)}" for namespace, size in largest)
    return use.name, format_bytes(use.used_bytes), format_bytes(use.max_bytes), shares
