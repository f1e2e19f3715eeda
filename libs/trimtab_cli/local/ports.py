"""Chooses the ports of the local processes, and keeps them while the processes restart."""

import enum
import socket

from trimtab_core.errors import WrongStateError

HOST = "127.0.0.1"


class PortChoice(enum.StrEnum):
    DEFAULT = "default"
    FREE = "free"
    PREFER_DEFAULT = "prefer-default"


class Ports:
    """Holds each port bound but not listening.

    That lets a server listen on it, and stops the kernel from giving it to anyone else.
    """

    def __init__(self, choice: PortChoice) -> None:
        self._choice = choice
        self._held: list[socket.socket] = []

    def reserve(
        self, default: int, process: str, *, any_will_do: bool = False, host: str = HOST
    ) -> int:
        if self._choice is not PortChoice.FREE:
            try:
                return self._bind(host, default)
            except OSError as error:
                if self._choice is PortChoice.DEFAULT and not any_will_do:
                    raise WrongStateError(
                        f"port {default}, which {process} needs, is in use; stop what uses it, "
                        "or run `trimtab up --free-ports`"
                    ) from error
        return self._bind(host, 0)

    def close(self) -> None:
        for held in self._held:
            held.close()

    def _bind(self, host: str, port: int) -> int:
        held = socket.socket()
        self._held.append(held)
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind((host, port))
        return int(held.getsockname()[1])
