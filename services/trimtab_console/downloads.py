"""The files that pages offer. Each is written whole first, so that a failure is an error page."""

import asyncio
import re
import zipfile
from pathlib import Path

from trimtab_console.backend import Backend
from trimtab_core.errors import NotFoundError
from trimtab_present.pages.render import Query
from trimtab_present.pages.report import make_report


async def trace(backend: Backend, query: Query, folder: Path) -> Path:
    file = _named(folder, query, ".trace.json.gz")
    await backend.export_trace(query.get("name", ""), file, run_id=query.get("run") or None)
    return file


async def capture(backend: Backend, query: Query, folder: Path) -> Path:
    """Each rank's torch.profiler trace."""
    ranks: dict[str, Path] = {}
    async for chunk in backend.capture_chunks(query.get("id", "")):
        name = f"rank-{chunk.rank}.{'error.txt' if chunk.error else 'pt.trace.json.gz'}"
        with ranks.setdefault(name, folder / name).open("ab") as output:
            output.write(chunk.error.encode() or chunk.data)
    if not ranks:
        raise NotFoundError("no rank has uploaded this capture yet, or it has expired")
    file = _named(folder, query, ".capture.zip")
    await asyncio.to_thread(_pack, file, ranks)
    return file


async def log(backend: Backend, query: Query, folder: Path) -> Path:
    with (file := _named(folder, query, ".log")).open("wb") as output:
        async for piece in backend.trial_log(query.get("name", "")):
            output.write(piece)
    return file


async def trials(backend: Backend, query: Query, folder: Path) -> Path:
    file = _named(folder, query, ".csv")
    file.write_bytes(await backend.export_experiment(query.get("name", "")))
    return file


async def report(backend: Backend, query: Query, folder: Path) -> Path:
    name, of_job = query.get("name", ""), query.get("kind") == "job"
    made = await make_report(backend, name, of_job=of_job, run_id=query.get("run", ""))
    file = _named(folder, query, ".html")
    file.write_text(made.html, encoding="utf-8")
    return file


def _named(folder: Path, query: Query, suffix: str) -> Path:
    stem = "-".join(re.findall(r"[A-Za-z0-9_]+", query.get("name", "")))[:100]
    return folder / f"{stem or 'trimtab'}{suffix}"


def _pack(file: Path, members: dict[str, Path]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, member in members.items():
            archive.write(member, name)
