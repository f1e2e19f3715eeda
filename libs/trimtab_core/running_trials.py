"""Where the keepers of local trials listen, for the next optimizer and for `trimtab down`."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# In the trials' folder. It holds a folder for each run, and that a socket for each command.
RUNNING_TRIALS = ".running"
KEEPER_SUFFIX = ".keeper"


@contextmanager
def connected(place: Path) -> Iterator[socket.socket]:
    """Never blocks. Raises `OSError` if no keeper listens there."""
    folder = os.open(place.parent, os.O_RDONLY)
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            # A socket's path has room for 107 bytes.
            connection.connect(f"/proc/self/fd/{folder}/{place.name}")
            yield connection
    finally:
        os.close(folder)
