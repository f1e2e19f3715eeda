"""What the service and a shim say to each other.

A new shim sends its pid and reads its request. From then on the service sends single bytes, and
the shim sends frames: `STARTED`, the output, and `ENDED`.

A later service connects to the request's `socket_path`, and is sent every frame from the first.
When the command ends, a file of those frames replaces the socket. A socket that nobody listens on
therefore means that the command was given up.

A shim may be older than the service that connects to it, so none of these values can change.
"""

import os

# The first byte of a new connection. The last of these is sent by `trimtab down`.
ATTACH, GIVE_UP, GIVE_UP_IF_ALONE = b"a", b"g", b"o"
# What the attached service may send.
TERMINATE, KILL = b"t", b"k"
# A frame is its kind, four bytes of length, and its data.
STARTED, OUTPUT, ERRORS, GAP, ENDED = b"S", b"O", b"E", b"G", b"X"
HEADER_BYTES = 5
# If no shim could be forked, the negated errno is sent in place of its pid.
PID_BYTES = 4
# The time between SIGTERM and SIGKILL.
GRACE_SECONDS = 2.0
CHUNK_BYTES = 2**16


def frame_of(kind: bytes, data: bytes) -> bytes:
    return kind + len(data).to_bytes(HEADER_BYTES - 1, "big") + data


def read_some(source: int, size: int = CHUNK_BYTES) -> bytes | None:
    """Returns no bytes at the end of the stream, and None if nothing has come yet."""
    try:
        return os.read(source, size)
    except BlockingIOError:
        return None
    except ConnectionError:
        return b""
