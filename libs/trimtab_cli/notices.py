"""Trimtab's own lines on a standard error that it shares with a job."""

import re
import shlex
import sys
from contextlib import suppress

from trimtab_core.names import default_namespace

# Control codes, and the bidirectional marks that would reverse the rest of a line.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """Users' text is shown as text, never as a terminal's control codes."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def tell(*lines: str) -> None:
    """Writes all at once, as the job may be writing too. A full or closed stream loses them."""
    if sys.stderr is not None:
        with suppress(OSError):
            sys.stderr.write("".join(f"trimtab: {visible(line)}\n" for line in lines))
            sys.stderr.flush()


def for_more(job: str) -> str:
    name = job.removeprefix(f"{default_namespace.get()}/")
    return f"For more: trimtab diagnose {shlex.quote(job if name.startswith('-') else name)}"
