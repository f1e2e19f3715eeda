"""A port for each trial, and how to tell that its service listens."""

import asyncio
import random
import socket
import ssl
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp

from trimtab_core import proc
from trimtab_experiments.workload import Probe

HOST = "127.0.0.1"
_PROBE_SECONDS = 2.0
_TRIES = 20
_LISTENING = "0A"


class Ports:
    def __init__(self) -> None:
        self._reserved: set[int] = set()

    @contextmanager
    def reserve(self, held: int = 0, among: Sequence[int] = (0,)) -> Iterator[int]:
        """A free port that no other running trial has been given, or the one that a trial holds.

        It is one of `among`, in which 0 leaves the choice to the kernel.
        """
        port = held
        while not held and (not port or port in self._reserved):
            port = _free_port(among)
        self._reserved.add(port)
        try:
            yield port
        finally:
            self._reserved.discard(port)


def _free_port(among: Sequence[int]) -> int:
    with socket.socket() as probe:
        for port in filter(None, random.choices(among, k=_TRIES)):
            with suppress(OSError):
                probe.bind((HOST, port))
                return port
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


def listening_ports(roots: Iterable[int]) -> set[int]:
    """The ports on which the descendants of these processes listen, and no other process's."""
    sockets = set()
    for pid in (pid for root in roots for pid in proc.descendants(root)):
        with suppress(OSError):
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    sockets.add(str(descriptor.readlink()))
    ports = set()
    for table in ("tcp", "tcp6") if any(name.startswith("socket:") for name in sockets) else ():
        with suppress(OSError):
            for row in map(str.split, Path("/proc/net", table).read_text().splitlines()[1:]):
                if row[3] == _LISTENING and f"socket:[{row[9]}]" in sockets:
                    ports.add(int(row[1].rpartition(":")[2], 16))
    return ports


async def is_open(host: str, port: int) -> bool:
    with suppress(OSError):
        async with asyncio.timeout(_PROBE_SECONDS):
            _, connection = await asyncio.open_connection(host, port)
        connection.close()
        return True
    return False


async def answers(host: str, port: int, probe: Probe) -> bool:
    """Whether the probe's path gives what Kubernetes counts as a success."""
    scheme = "https" if probe.https else "http"
    with suppress(aiohttp.ClientError, TimeoutError, ssl.SSLError, ValueError):
        async with (
            asyncio.timeout(_PROBE_SECONDS),
            aiohttp.ClientSession() as session,
            session.get(
                f"{scheme}://{host}:{port}/{probe.http_path.removeprefix('/')}",
                headers=probe.http_headers,
                allow_redirects=False,
                ssl=False,
            ) as response,
        ):
            return 200 <= response.status < 400
    return False
