"""The files that pages offer. Each is written whole first, so that a failure is an error page."""

import asyncio
import zipfile
from collections.abc import AsyncIterator
from pathlib import Path

from trimtab_core.errors import NotFoundError
from trimtab_core.rpc.discovery import COLLECTOR
from trimtab_present.pages.client import PageClient
from trimtab_present.pages.render import Query
from trimtab_present.pages.report import make_report
from trimtab_protos.trimtab.collector.v1 import CaptureChunk, JobsStub, ReadCaptureRequest


async def trace(client: PageClient, query: Query, file: Path) -> None:
    await client.export_trace(query.get("name", ""), file, run_id=query.get("run") or None)


async def capture(client: PageClient, query: Query, file: Path) -> None:
    """Zips each rank's torch.profiler trace, which is first written beside `file`."""
    ranks: dict[str, Path] = {}
    async for chunk in _chunks(client, query.get("id", "")):
        name = f"rank-{chunk.rank}.{'error.txt' if chunk.error else 'pt.trace.json.gz'}"
        with ranks.setdefault(name, file.with_name(name)).open("ab") as output:
            output.write(chunk.error.encode() or chunk.data)
    if not ranks:
        raise NotFoundError("no rank has uploaded this capture yet, or it has expired")
    await asyncio.to_thread(_pack, file, ranks)


async def log(client: PageClient, query: Query, file: Path) -> None:
    with file.open("wb") as output:
        async for piece in client.trial_log(query.get("name", "")):
            output.write(piece)


async def trials(client: PageClient, query: Query, file: Path) -> None:
    file.write_bytes(await client.export_experiment(query.get("name", "")))


async def report(client: PageClient, query: Query, file: Path) -> None:
    name, of_job = query.get("name", ""), query.get("kind") == "job"
    made = await make_report(client, name, of_job=of_job, run_id=query.get("run", ""))
    file.write_text(made.html, encoding="utf-8")


async def _chunks(client: PageClient, capture_id: str) -> AsyncIterator[CaptureChunk]:
    with client.links[COLLECTOR].call(JobsStub, timeout=None) as stub:
        async for chunk in stub.read_capture(ReadCaptureRequest(capture_id)):
            yield chunk


def _pack(file: Path, members: dict[str, Path]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, member in members.items():
            archive.write(member, name)
