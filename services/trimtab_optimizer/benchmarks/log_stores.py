"""Where raw logs go when no bucket takes them."""

import asyncio
import os
import secrets
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from trimtab_optimizer.engine.context import patiently
from trimtab_runtime.store import Index, Store

_PART_BYTES = 8 * 2**20


class LogStore(Protocol):
    # Completes the note "raw logs are ...".
    place: str

    async def put(self, key: str, log: bytes) -> None:
        """Raises `OSError` if the log cannot be stored."""

    async def get(self, key: str) -> bytes | None: ...

    async def delete(self, keys: Iterable[str]) -> None: ...


class FolderLogStore:
    place = "on disk"

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    async def put(self, key: str, log: bytes) -> None:
        await asyncio.to_thread(self._write, self._folder / key, log)

    async def get(self, key: str) -> bytes | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return await asyncio.to_thread((self._folder / key).read_bytes)
        return None

    async def delete(self, keys: Iterable[str]) -> None:
        def remove() -> None:
            for key in keys:
                with suppress(OSError):
                    (self._folder / key).unlink()
                    for parent in list(Path(key).parents)[:-1]:
                        (self._folder / parent).rmdir()

        await asyncio.to_thread(remove)

    def _write(self, file: Path, log: bytes) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(f".{secrets.token_hex(8)}")
        with draft.open("wb") as opened:
            opened.write(log)
            opened.flush()
            os.fsync(opened.fileno())
        draft.replace(file)


class MongoLogStore:
    """For replicas that share no folder. A log is compressed, and cut to fit into documents."""

    place = "in MongoDB"

    def __init__(self, store: Store) -> None:
        self._parts = store.collection("raw_logs", indexes=[Index([("key", 1), ("part", 1)])])

    async def put(self, key: str, log: bytes) -> None:
        packed = await asyncio.to_thread(zlib.compress, log)

        async def write() -> None:
            await self.delete([key])
            for part, start in enumerate(range(0, len(packed), _PART_BYTES)):
                data = packed[start : start + _PART_BYTES]
                await self._parts.insert(
                    {"_id": f"{key}/{part}", "key": key, "part": part, "data": data}
                )

        await patiently(write)

    async def get(self, key: str) -> bytes | None:
        parts = await self._parts.find({"key": key}, sort=[("part", 1)])
        # A log that is absent, or is still being written, fails to decompress.
        with suppress(zlib.error):
            return await asyncio.to_thread(zlib.decompress, b"".join(p["data"] for p in parts))
        return None

    async def delete(self, keys: Iterable[str]) -> None:
        await self._parts.delete({"key": {"$in": list(keys)}})
