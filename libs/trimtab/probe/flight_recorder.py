"""Reads PyTorch's Flight Recorder, which lists the collectives that this process has enqueued."""

import json
import sys
from collections.abc import Callable

# NCCL and Gloo each have a recorder. No public function gives either's contents.
_DUMPERS = ("_dump_nccl_trace_json", "_dump_fr_trace_json")


def read_counts() -> list[object]:
    """Each group's enqueued and completed counts. This asks the device nothing."""
    return [
        json.loads(_dump(name, with_entries=False) or "{}").get("pg_status") for name in _DUMPERS
    ]


def read_dumps() -> list[str]:
    """NCCL's and then Gloo's, as JSON. One that this PyTorch lacks is empty."""
    return [_dump(name, with_entries=True) for name in _DUMPERS]


def _dump(name: str, *, with_entries: bool) -> str:
    module = sys.modules.get("torch._C._distributed_c10d")
    dumper: Callable[[bool, bool], bytes] | None = getattr(module, name, None)
    try:
        return dumper(with_entries, False).decode(errors="replace") if dumper else ""
    except (RuntimeError, TypeError):
        return ""
