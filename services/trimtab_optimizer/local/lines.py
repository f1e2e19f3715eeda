"""A stream of output, cut into whole lines so that two streams never mix in one."""

from collections.abc import Callable

from trimtab_optimizer.parsers.text import without_colours

_MAX_LINE_BYTES = 2**16


class Lines:
    def __init__(self, on_lines: Callable[[bytes], None]) -> None:
        self._on_lines = on_lines
        self._partial = b""
        self._is_in_mid_line = False

    def skip(self) -> None:
        """Some of the stream is missing here. The lines that this cuts are dropped."""
        self._partial, self._is_in_mid_line = b"", True

    def add(self, data: bytes) -> None:
        if self._is_in_mid_line:
            _, line_end, data = data.partition(b"\n")
            self._is_in_mid_line = not line_end
        data = self._partial + data
        cut = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if not cut and len(data) > _MAX_LINE_BYTES:
            cut = data.rfind(b" ") + 1 or len(data)
        self._partial = data[cut:]
        if cut:
            self._on_lines(data[:cut])

    def end(self) -> None:
        if self._partial:
            self._on_lines(self._partial + b"\n")
            self._partial = b""


def last_words(lines: bytes) -> str:
    """The last line that says anything, fit for a message."""
    text = without_colours(lines[-1000:]).strip()
    return text.splitlines()[-1].strip()[:300] if text else ""
