"""Which mishap a run is to have, and when. The jobs import nothing of Trimtab's."""

import argparse
import functools
import json
import os
import time
from pathlib import Path

_parser = argparse.ArgumentParser()
_parser.add_argument("mishap")
_parser.add_argument("--on-rank", type=int, default=0)
_parser.add_argument("--steps", type=int, default=60)
_parser.add_argument("--epoch", type=int, default=1000, help="steps in one epoch")
_parser.add_argument("--workers", type=int, default=0)
_parser.add_argument("--spawn", type=int, default=0, help="ranks that the script starts itself")
_parser.add_argument("--start-up", type=float, default=150, help="seconds of a slow start")
OPTIONS = _parser.parse_args()
MIB = 2**20
# The step at which a mishap strikes, unless it belongs to the start or the end.
FATAL_STEP = 30
_STEP_SECONDS = 0.05


def rank() -> int:
    return int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0)


def has(mishap: str, step: int = FATAL_STEP) -> bool:
    """Whether this process has the mishap now."""
    is_due = OPTIONS.mishap == mishap and rank() == OPTIONS.on_rank and step >= FATAL_STEP
    if is_due:
        announce()
    return is_due


@functools.cache
def announce() -> None:
    """Tells the benchmark when the mishap began, and in which process."""
    draft = Path(f"began.{os.getpid()}")
    draft.write_text(json.dumps({"time": time.time(), "pid": os.getpid()}))
    draft.rename("began.json")


def wait_for_device() -> None:
    """Stands for a GPU's work, so that many jobs can share two cores."""
    time.sleep(_STEP_SECONDS)
