"""Holds one run's output for a parser, which reads it whole."""

from trimtab_core.units import format_bytes

_KEPT_BYTES_AT_EACH_END = 8 * 2**20


class Capture:
    """Keeps only the start and the end of a very long output."""

    def __init__(self) -> None:
        self._head = bytearray()
        self._tail = bytearray()
        self._dropped = 0

    def read(self, lines: bytes) -> None:
        (self._head if len(self._head) < _KEPT_BYTES_AT_EACH_END else self._tail).extend(lines)
        if (excess := len(self._tail) - _KEPT_BYTES_AT_EACH_END) > 0:
            cut = self._tail.find(b"\n", excess) + 1 or excess
            del self._tail[:cut]
            self._dropped += cut

    def note(self) -> str:
        """What the reader of a result should know of the part that was left out, if any was."""
        kept = format_bytes(_KEPT_BYTES_AT_EACH_END)
        note = f"of a long log, only the first and last {kept} were kept and parsed"
        return note if self._dropped else ""

    def log(self) -> bytes:
        gap = f"[trimtab: {format_bytes(self._dropped)} of output left out]\n".encode()
        return bytes(self._head + (gap if self._dropped else b"") + self._tail)
