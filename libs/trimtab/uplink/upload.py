"""Sends a finished capture to the collector, gzipped and in chunks."""

import asyncio
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from trimtab.probe.capture import Captured
from trimtab_core.errors import UnavailableError
from trimtab_core.files import CAPTURE_CHUNK_BYTES, CAPTURE_TOO_LARGE, MAX_CAPTURE_BYTES
from trimtab_core.rpc.reporter import Reporter
from trimtab_protos.trimtab.collector.v1 import CaptureChunk, ReportsStub

_GZIP = 16 + zlib.MAX_WBITS
_TRIES = 60


async def upload(reporter: Reporter, captured: Captured) -> None:
    chunk = partial(CaptureChunk, capture_id=captured.capture_id, member_id=reporter.member_id)
    sent, error = 0, captured.error
    file = Path(captured.file) if captured.file else None
    try:
        if file and file.stat().st_size > MAX_CAPTURE_BYTES:
            error = CAPTURE_TOO_LARGE
        for data in _compressed(file) if file and not error else ():
            await _send(reporter, chunk(index=sent, data=data))
            sent += 1
        await _send(reporter, chunk(index=sent, last=True, error=error, too_late=captured.too_late))
    finally:
        if file:
            file.unlink(missing_ok=True)


def _compressed(file: Path) -> Iterator[bytes]:
    compressor = zlib.compressobj(1, wbits=_GZIP)
    with file.open("rb") as opened:
        while block := opened.read(CAPTURE_CHUNK_BYTES):
            yield compressor.compress(block)
    yield compressor.flush()


async def _send(reporter: Reporter, chunk: CaptureChunk) -> None:
    for tries_left in reversed(range(_TRIES)):
        try:
            await reporter.join()
            with reporter.link.call(ReportsStub) as collector:
                await collector.upload_capture(chunk)
            return
        except UnavailableError:
            if not tries_left:
                raise
        await asyncio.sleep(1)
