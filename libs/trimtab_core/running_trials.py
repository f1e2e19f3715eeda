"""Where the shims of local trials listen, for the next optimizer and for `trimtab down`."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# In the trials' folder. It has a folder for each run, with a socket for each command.
RUNNING_TRIALS = ".running"
# Trials of every release must be found, so this cannot change.
SOCKET_SUFFIX = ".keeper"


@contextmanager
def connected(path: Path) -> Iterator[socket.socket]:
    """Never blocks. Raises `OSError` if no shim listens there."""
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            # A socket's path has room for 107 bytes.
            connection.connect(f"/proc/self/fd/{folder}/{path.name}")
            yield connection
    finally:
        os.close(folder)
