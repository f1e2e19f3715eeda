"""Serves the probes of one node, over one connection to each service."""

import asyncio
import json
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import suppress

from trimtab.probe import channel
from trimtab.probe.channel import Message
from trimtab.uplink.memory import note_holders
from trimtab.uplink.rank import Node, RankLink
from trimtab_core.growth.watch import GrowthWatch
from trimtab_core.rpc.discovery import SWITCH, find_token
from trimtab_core.rpc.link import Link

log = logging.getLogger("trimtab")

_PIECE_BYTES = 2**18
_MAX_WARNINGS = 5
_CLOSE_SECONDS = 5.0


class Uplink:
    def __init__(self, collector: Link, started_ns: int, growth: GrowthWatch | None = None) -> None:
        # The lowest rank that has made a step here.
        self.lowest_rank: int | None = None
        switches = Link(SWITCH, lambda: find_token("trainer"))
        self._node = Node(collector, switches, started_ns, self._warn, growth or GrowthWatch())
        self._ranks: dict[int, RankLink] = {}
        self._peers: dict[asyncio.Task[None], socket.socket] = {}
        self._warnings: set[str] = set()
        self._listener: socket.socket | None = None

    def ranks(self) -> list[RankLink]:
        return list(self._ranks.values())

    def listen(self, listener: socket.socket) -> None:
        self._listener = listener
        listener.setblocking(False)
        asyncio.get_running_loop().add_reader(listener, self._accept)

    def serve(self, peer: socket.socket) -> "asyncio.Task[None]":
        task = asyncio.create_task(self._serve(peer))
        self._peers[task] = peer
        task.add_done_callback(self._peers.pop)
        return task

    async def close(self) -> None:
        """Pass on what has been sent. A process that is still there is cut off."""
        if self._listener is not None:
            self._accept()
            asyncio.get_running_loop().remove_reader(self._listener)
            self._listener.close()
        for peer in self._peers.values():
            with suppress(OSError):
                peer.shutdown(socket.SHUT_RD)
        if self._peers:
            await asyncio.wait(list(self._peers))
        self._node.switches.close()

    def _accept(self) -> None:
        assert self._listener is not None
        with suppress(OSError):  # There are no more.
            while True:
                peer = self._listener.accept()[0]
                self.serve(peer) if channel.is_trusted(peer) else peer.close()

    async def _serve(self, peer: socket.socket) -> None:
        peer.setblocking(False)

        def tell(message: Message) -> None:
            # A process that has gone or is frozen has no use for it.
            with suppress(OSError):
                peer.send(channel.encode(message), socket.MSG_NOSIGNAL)

        rank: RankLink | None = None
        leaving: Message = {"exit_code": None, "seconds": _CLOSE_SECONDS}
        # If the peer is a loader's worker: its frames, and their numbers in its rank's profile.
        frames: list[list[object]] = []
        numbers: list[int] = []
        try:
            async for message in _messages(peer):
                if "join" in message:
                    rank = RankLink(self._node, message["join"], tell)
                    self._ranks[rank.pid] = rank
                elif "leave" in message:
                    leaving = message["leave"]
                    break
                elif rank is not None:
                    self._pass_on(rank, message)
                else:
                    frames += message["frames"]
                    if served := self._ranks.get(message["worker"]):
                        numbers += served.profile.number(frames[len(numbers) :])
                        served.profile.add_from_worker(message["samples"], numbers)
                        note_holders(served.growth, served.placement.rank, message, in_worker=True)
        except Exception as error:
            self._warn(f"a process is no longer watched: {error!r}")
        finally:
            if rank is not None:
                await rank.close(leaving["exit_code"], leaving["seconds"])
                if self._ranks.get(rank.pid) is rank:
                    del self._ranks[rank.pid]
            # The probe waits for this, and a forked child may hold a copy of the socket.
            with suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)
            peer.close()

    def _pass_on(self, rank: RankLink, message: Message) -> None:
        rank.take(message)
        number = rank.placement.rank
        if rank.has_stepped and (self.lowest_rank is None or number < self.lowest_rank):
            self.lowest_rank = number

    def _warn(self, message: str) -> None:
        """Warns a few times at most: a training log is not ours to fill."""
        if message not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
            self._warnings.add(message)
            log.warning("trimtab: %s", message)


async def _messages(peer: socket.socket) -> AsyncIterator[Message]:
    """Reads the socket itself: asyncio's stream drops what it holds if the peer resets."""
    received = bytearray()
    with suppress(OSError):
        while piece := await asyncio.get_running_loop().sock_recv(peer, _PIECE_BYTES):
            received += piece
            if b"\n" in piece:
                *lines, received = received.split(b"\n")
                for line in lines:
                    yield json.loads(line)
