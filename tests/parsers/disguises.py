"""Ways to save or surround a log that must not change its result."""

import re
from collections.abc import Callable

NOISE = """\
+ exec ./run.sh --threads=4
WARNING: 3 of 4 workers ready, retrying in 0.5 s
2024-05-01 10:00:00,123 INFO café ✓
================================
pulling 12%\rpulling 100%
exit code: 0
retries=2
# done
1 2 3
{"level": "info"}
"""


def _each_line(text, form):
    return "".join(form.format(line) for line in text.splitlines())


def _coloured(text):
    text = re.sub(r"\d+\.\d+", "\x1b[1;38;5;208m\\g<0>\x1b(B\x1b[m", text)
    return "\x1b]0;title\x07" + _each_line(text, "\x1b[32m{}\x1b[0m\x1b[K\n")


def _noisy(text):
    return f"{NOISE}{text}\n{NOISE}"


DISGUISES: dict[str, Callable[[str], bytes]] = {
    "CRLF": lambda text: _each_line(text, "{}\r\n").encode(),
    "CRLF twice over": lambda text: _each_line(text, "{}\r\r\n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "colour": lambda text: _coloured(text).encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without a BOM": lambda text: text.encode("utf-16-be"),
    "noise": lambda text: _noisy(text).encode(),
    "binary noise": lambda text: b"\x80\xfe\x00\x01\n" + text.encode() + b"\n\xc3",
    "timestamps": lambda text: _each_line(text, "2024-05-01T10:00:00.123456789Z {}\n").encode(),
    "Compose": lambda text: _each_line(text, "bench-1  | {}\n").encode(),
    "MPI tags": lambda text: _each_line(text, "[1,0]<stdout>:{}\n").encode(),
    "Open MPI 5": lambda text: _each_line(text, "[prterun-a-71@1,0]<stdout>:{}\n").encode(),
    "all at once": lambda text: _each_line(_coloured(_noisy(text)), "{}\r\n").encode("utf-16"),
}
