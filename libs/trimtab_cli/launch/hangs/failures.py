"""Finds a failure that may be why a rank stands still. Its stack would not show one."""

import signal
import time
from collections.abc import Sequence

from trimtab_cli.launch.post_mortem.processes import Python
from trimtab_cli.launch.post_mortem.ranks import Ranks
from trimtab_protos.trimtab.collector.v1 import Standstill

# A pool's other workers go on for a while after one has died.
_AFTERMATH_SECONDS = 60.0
# A program ends its own workers with SIGTERM.
_FATAL = {-each: each.name for each in signal.Signals if each != signal.SIGTERM}
_MAX_TYPE_CHARACTERS = 100


def add_failures(standstill: Standstill, pythons: Sequence[Python]) -> None:
    since_ns = time.perf_counter_ns() - (standstill.line_seconds + _AFTERMATH_SECONDS) * 1e9
    ranks = Ranks(pythons)
    living = {ranks.of(each): each for each in pythons if not each.ended_ns and ranks.is_rank(each)}
    for still in standstill.ranks:
        if python := living.get(still.rank):
            children = [each for each in ranks.children[python] if (each.ended_ns or 0) > since_ns]
            still.failure = _failure_of(python, children)


def _failure_of(python: Python, ended_children: Sequence[Python]) -> str:
    if note := python.notes.get("uncaught"):
        kind = note["uncaught"][0]["type"][:_MAX_TYPE_CHARACTERS]
        return f"has crashed with {kind}, and cannot exit"
    signals = (_FATAL.get(each.status or 0) for each in ended_children)
    return next((f"has lost a child process to {name}" for name in signals if name), "")
