"""One shim's loop: it relays the command's output, and obeys whichever service is attached."""

import os
import resource
import select
import signal
import socket
import time

from trimtab_optimizer.runners.local.shim import command, protocol
from trimtab_optimizer.runners.local.shim.output import Output, Transcript

_NEVER = float("inf")


class Endpoint:
    """The socket that a later service connects to. It renames the folder, so we hold that open."""

    def __init__(self, path: str) -> None:
        folder, name = os.path.split(path)
        opened = f"/proc/self/fd/{os.open(folder, os.O_RDONLY)}"  # Short enough for a socket.
        self._path, self._draft = f"{opened}/{name}", f"{opened}/.{name}"
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(self._draft)
        self.listener.listen()
        # This goes by the folder's name, and so fails if a later service has taken the folder over.
        os.rename(self._draft, path)  # noqa: PTH104

    def leave(self, frames: bytes) -> None:
        """Replace the socket with a file of these frames."""
        try:
            with open(self._draft, "wb") as file:  # noqa: PTH123
                file.write(frames)
            os.rename(self._draft, self._path)  # noqa: PTH104
        except OSError:
            pass  # The service that is attached is told all the same.


class Shim:
    """With `needs_service`, a failure is not recorded, as a dead service may have caused it."""

    def __init__(
        self, endpoint: Endpoint | None, orphan_seconds: float, needs_service: bool
    ) -> None:
        self._endpoint = endpoint
        self._orphan_seconds = orphan_seconds if endpoint else 0
        self._needs_service = needs_service
        # The connection to the attached service, which at first is standard input.
        self._service: int | None = 0
        # Connections that are not attached.
        self._callers: list[int] = []
        self._unsent = bytearray()
        self._transcript = Transcript()
        self._output = Output()
        self._pid, self._problem = 0, ""
        self._kill_at = _NEVER
        self._asked_to_end = self._given_up = False
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)

    def run(self, launch: command.Command) -> None:
        started = time.monotonic()
        self._pid, self._problem = command.start(launch, self._output)
        os.set_blocking(0, False)
        self._unsent += self._greeting()
        while (status := command.reap(self._pid)) is None:
            self._serve()
        seconds = time.monotonic() - started
        command.send_signal(-self._pid, signal.SIGKILL)
        command.kill_the_rest()
        while self._relay():
            pass
        # At a shutdown the command may get its SIGTERM just before we get ours.
        if self._given_up or signal.SIGTERM in (protocol.read_some(self._signals) or b""):
            self._given_up, status = True, status or -signal.SIGTERM
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        paging = used.ru_maxrss, used.ru_minflt, used.ru_oublock
        self._emit(protocol.ENDED, _words(status, seconds, used.ru_utime + used.ru_stime, *paging))
        self._finish(is_void=self._given_up or (status != 0 and self._needs_service))

    def _finish(self, *, is_void: bool) -> None:
        if self._endpoint:
            if not is_void:
                self._endpoint.leave(self._greeting() + self._transcript.frames())
            self._endpoint.listener.close()
        for caller in self._callers:
            os.close(caller)
        while self._service is not None and self._unsent:
            select.select([], [self._service], [])
            self._send()

    def _greeting(self) -> bytes:
        words = _words(self._pid, int(self._asked_to_end), self._problem)
        return protocol.frame_of(protocol.STARTED, words)

    def _serve(self) -> None:
        service = [] if self._service is None else [self._service]
        listener = [self._endpoint.listener.fileno()] if self._endpoint else []
        # A service that falls behind holds the command up, and so misses none of its output.
        pipes = list(self._output.pipes) if len(self._unsent) < protocol.CHUNK_BYTES else []
        readable, writable, _ = select.select(
            [self._signals, self._output.signals, *pipes, *service, *self._callers, *listener],
            service if self._unsent else [],
            [],
            min(max(0, self._kill_at - time.monotonic()), 3600),
        )
        if writable:
            self._send()
        for source in readable:
            self._attend_to(source)
        if time.monotonic() >= self._kill_at:
            self._given_up, self._kill_at = True, _NEVER
            command.send_signal(-self._pid, signal.SIGKILL)

    def _attend_to(self, source: int) -> None:
        if source in self._output.pipes:
            self._relay()
        elif source == self._output.signals:
            self._output.note_writes()
        elif source == self._service:
            self._obey(protocol.read_some(source))
        elif source in self._callers:
            self._answer(source)
        elif source == self._signals:
            if signal.SIGTERM in (protocol.read_some(source) or b""):
                self._give_up()
        elif self._endpoint and source == self._endpoint.listener.fileno():
            self._callers.append(self._endpoint.listener.accept()[0].detach())
            os.set_blocking(self._callers[-1], False)

    def _answer(self, caller: int) -> None:
        said = protocol.read_some(caller, 1)
        if said == b"" or (said == protocol.GIVE_UP_IF_ALONE and self._service is not None):
            self._callers.remove(caller)
            os.close(caller)
        elif said in (protocol.GIVE_UP, protocol.GIVE_UP_IF_ALONE):
            self._give_up()
        elif said == protocol.ATTACH and not self._given_up:
            self._detach()
            self._callers.remove(caller)
            self._service, self._kill_at = caller, _NEVER
            self._unsent += self._greeting() + self._transcript.frames()

    def _obey(self, said: bytes | None) -> None:
        if said == b"":
            self._detach()
        elif said:
            self._asked_to_end |= protocol.TERMINATE in said
            number = signal.SIGKILL if protocol.KILL in said else signal.SIGTERM
            command.send_signal(-self._pid, number)

    def _give_up(self) -> None:
        if not self._given_up:
            self._given_up, self._kill_at = True, time.monotonic() + protocol.GRACE_SECONDS
            command.send_signal(-self._pid, signal.SIGTERM)

    def _detach(self) -> None:
        if self._service is not None:
            os.close(self._service)
        self._service = None
        self._unsent.clear()
        self._kill_at = min(self._kill_at, time.monotonic() + self._orphan_seconds)

    def _relay(self) -> bool:
        pieces = self._output.read()
        for kind, data in pieces:
            self._emit(kind, data)
        return bool(pieces)

    def _emit(self, kind: bytes, data: bytes) -> None:
        self._transcript.add(frame := protocol.frame_of(kind, data))
        if self._service is not None:
            self._unsent += frame

    def _send(self) -> None:
        assert self._service is not None
        try:
            del self._unsent[: os.write(self._service, self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._detach()


def _words(*words: object) -> bytes:
    return " ".join(map(str, words)).encode()
