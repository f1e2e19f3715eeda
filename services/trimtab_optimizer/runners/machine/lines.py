"""A stream of output, cut into whole lines so that two streams never mix in one."""

import re
from collections.abc import Callable

from trimtab_parsers.text import without_colours

_MAX_LINE_BYTES = 2**16
_SEARCHED_BYTES = 4096
_METRIC = re.compile(rb"\b([A-Za-z_]\w*+)['\"]? ?(?:=|: ) *+[-+]?\.?[0-9]")


class Lines:
    def __init__(self, on_lines: Callable[[bytes], None]) -> None:
        self._on_lines = on_lines
        self._partial = b""
        self._is_in_mid_line = False
        # The command's other stream. Their prints of a metric must stay in order.
        self.other: Lines | None = None

    def skip(self) -> None:
        """Some of the stream is missing here. The lines that this cuts are dropped."""
        self._partial, self._is_in_mid_line = b"", True

    def add(self, data: bytes) -> None:
        if self._is_in_mid_line:
            _, line_end, data = data.partition(b"\n")
            self._is_in_mid_line = not line_end
        data = self._partial + data
        if (other := self.other) and other._partial and _share_a_metric(other._partial, data):
            # Held back until its line ends, the other's value would seem to be the later one.
            other.end()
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


class Streams:
    """The two streams of one command."""

    def __init__(self, on_lines: Callable[[bytes], None]) -> None:
        self.output, self.errors = Lines(on_lines), Lines(self._on_errors)
        self.output.other, self.errors.other = self.errors, self.output
        self._on_lines = on_lines
        # The end of a message about its failure: the last line of its errors that says anything.
        self.last_words = ""

    def _on_errors(self, lines: bytes) -> None:
        if text := without_colours(lines[-1000:]).strip():
            self.last_words = f": {text.splitlines()[-1].strip()[:300]}"
        self._on_lines(lines)


def _share_a_metric(one: bytes, other: bytes) -> bool:
    names = set(_METRIC.findall(one[-_SEARCHED_BYTES:]))
    return bool(names) and not names.isdisjoint(_METRIC.findall(other))
