"""The fork server. The service starts it once, and it forks a shim for each socket it is sent.

Starting an interpreter for each shim would be a third of what a short trial costs.
"""

import marshal
import os
import signal
import socket
from contextlib import suppress

from trimtab_optimizer.runners.local.shim.command import has_children
from trimtab_optimizer.runners.local.shim.protocol import PID_BYTES, read_some
from trimtab_optimizer.runners.local.shim.supervisor import Endpoint, Shim


def _receive(size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += read_some(0, size - len(data)) or os._exit(1)
    return data


def _listen_at(path: str) -> Endpoint | None:
    try:
        return Endpoint(path) if path else None
    except FileNotFoundError:
        os._exit(1)  # A later service has taken the folder over, and starts the command itself.
    except OSError:
        return None  # Some file systems hold no sockets. The command then ends with the service.


def _tell_pid(connection: int, pid: int) -> None:
    with suppress(ConnectionError):
        os.write(connection, pid.to_bytes(PID_BYTES, "big", signed=True))


def _be_a_shim(connection: int) -> None:
    os.dup2(connection, 0)
    os.close(connection)
    os.setsid()
    _tell_pid(0, os.getpid())
    request = marshal.loads(_receive(int.from_bytes(_receive(4), "big")))
    shim = Shim(
        _listen_at(request["socket_path"]), request["orphan_seconds"], request["needs_service"]
    )
    shim.run(request["command"])


def main() -> None:
    """The fork server ends with the service, and its shims go on."""
    signal.signal(signal.SIGCHLD, lambda *_: has_children())
    service = socket.socket(fileno=0)
    while connections := socket.recv_fds(service, 1, maxfds=1)[1]:
        try:
            if os.fork() == 0:
                try:
                    _be_a_shim(connections[0])
                finally:
                    os._exit(0)
        except OSError as error:
            _tell_pid(connections[0], -(error.errno or 1))
        os.close(connections[0])


if __name__ == "__main__":
    main()
