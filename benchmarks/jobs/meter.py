"""What every script shares: its flags, its own record of steps, and the sizing of its fault.

A machine's speed drifts, so a fault is given time in proportion to the step as last measured.
"""

import argparse
import json
import os
import random
import time
from collections.abc import Iterator
from multiprocessing.sharedctypes import RawValue
from pathlib import Path

VOCABULARY = 512
ROWS = 16
GROWING_ROWS = (12, 16, 24, 32)
LONGEST = 128
_LENGTH = 64
_FIRST_GUESS_SECONDS = 0.05


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    add = parser.add_argument
    add("--out", type=Path, required=True, help="a folder for step times and checkpoints")
    add("--seconds", type=float, default=10.0, help="how long to step for")
    add("--seed", type=int, default=0)
    add("--threads", type=int, default=1)
    add("--layers", type=int, default=2)
    add("--width", type=int, default=128)
    add("--workers", type=int, default=0)
    add("--epoch-steps", type=int, default=100)
    add("--eval-every", type=int, default=0)
    add("--save-every", type=int, default=0)
    add("--inputs", choices=("fixed", "variable", "longer", "larger", "ramp"), default="fixed")
    add("--parallel", choices=("ddp", "fsdp"))
    add("--pin", action="store_true", help="give each rank a core of its own")
    add("--preloaded", action="store_true", help="in train_numpy.py, run the model alone")
    add("--fault", default="")
    add("--size", type=float, default=0.0, help="time added to a step; 0 is one call a step")
    add("--onset", type=float, default=0.0, help="the share of the run before the fault")
    add("--rank", type=int, help="the one rank that has the fault")
    add("--turns", action="store_true", help="step only as told through FIFOs in --out")
    return parser.parse_args()


class Meter:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.rank = int(os.environ.get("RANK", "0"))
        self.steps = 0
        # For faults that the script cannot time itself: in a loader worker, or a framework.
        self.blames_gaps = False
        # Shared with forked loader workers.
        self._pace = RawValue("d", _FIRST_GUESS_SECONDS)
        self._progress = RawValue("d", 0.0)
        self._pid = os.getpid()
        self._chance = random.Random(options.seed)
        self._first = self._began = self._ended = 0.0
        self._credit = self._spent = self._spent_before_step = 0.0
        options.out.mkdir(parents=True, exist_ok=True)
        self._log = (options.out / f"steps-{self.rank}.jsonl").open("w", buffering=1)
        self._turns = Turns(options.out) if options.turns else None
        os.register_at_fork(after_in_child=self._forget_credit)

    def _forget_credit(self) -> None:
        self._credit = 0.0

    @property
    def pace(self) -> float:
        """The seconds that a step takes without its fault."""
        return float(self._pace.value)

    @property
    def progress(self) -> float:
        return float(self._progress.value)

    @property
    def is_over(self) -> bool:
        return self._turns.is_over if self._turns else self.progress >= 1

    def has(self, fault: str) -> bool:
        options = self.options
        is_here = options.rank in (None, self.rank) and self.progress >= options.onset
        return is_here and options.fault == fault

    def shape(self) -> tuple[int, int]:
        """The rows and the length of the next batch."""
        stage = min(3, int(4 * self.progress))
        if self.has("larger_batches"):
            return round(ROWS * (1 + self.options.size)), _LENGTH
        return {
            "fixed": (ROWS, _LENGTH),
            "variable": (ROWS, self._chance.choice((32, 48, 64, 80, 96))),
            "longer": (ROWS, (40, 56, 80, 112)[stage]),
            "larger": (GROWING_ROWS[stage], _LENGTH),
            "ramp": (ROWS, 40 + 4 * int(16 * min(1, self.progress))),
        }[self.options.inputs]

    def rounds(self, fault: str, steps: float = 1.0) -> Iterator[None]:
        """Go round as often as gives the fault its share of so many steps. Often that is never."""
        if not self.has(fault):
            return
        self._credit += self.options.size * self.pace * steps
        is_first = True
        while self._credit > 0 if self.options.size else is_first:
            began, is_first = time.perf_counter(), False
            yield
            self.charge(time.perf_counter() - began)

    def batch_rounds(self, fault: str, share: float = 1.0) -> Iterator[None]:
        """As `rounds`, for a share of a batch. A worker must first outlast the step."""
        if os.getpid() != self._pid and self.has(fault):
            share *= self.options.workers * (1 + 1 / self.options.size)
        return self.rounds(fault, share)

    def is_due(self, fault: str) -> bool:
        """Call once a step, for a fault whose time is charged afterwards."""
        if not self.has(fault):
            return False
        self._credit += self.options.size * self.pace
        return self._credit > 0

    def charge(self, seconds: float) -> None:
        self._credit -= seconds
        self._spent += seconds

    def begin(self) -> None:
        self._began = time.perf_counter()
        if self.blames_gaps and self.steps and self.has(self.options.fault):
            self.charge(self._began - self._ended)
        self._spent_before_step = self._spent

    def end(self, work: int, loss: float = 0.0, *, blame_excess: bool = False) -> None:
        self._ended = time.perf_counter()
        if blame_excess:
            self.charge(max(0.0, self._ended - self._began - self.pace))
        seconds = self._ended - self._began - (self._spent - self._spent_before_step)
        record = {
            "start": self._began,
            "seconds": seconds,
            "work": work,
            "loss": loss.hex(),
            "is_faulty": self.has(self.options.fault),
            "fault_seconds": self._spent_before_step,
            "queued_seconds": _queued_seconds(),
        }
        self._log.write(json.dumps(record) + "\n")
        self.steps += 1
        if self.steps == 1:
            self._first = self._ended
        else:
            self._pace.value += (seconds - self.pace) / min(self.steps - 1, 10)
        if self._turns:
            self._turns.step_ended(self.pace)
        else:
            self._progress.value = (self._ended - self._first) / self.options.seconds

    def every(self, steps: int) -> bool:
        return steps > 0 and self.steps % steps == 0


class Turns:
    """Reads how many steps to take, takes them, and answers with the seconds that they took."""

    def __init__(self, folder: Path, warm_up_steps: int = 20) -> None:
        self.is_over = False
        self._orders = (folder / "orders").open()
        self._answers = (folder / "answers").open("w", buffering=1)
        self._left = warm_up_steps
        self._began = time.perf_counter()

    def step_ended(self, pace: float) -> None:
        self._left -= 1
        if self._left == 0:
            self._answers.write(f"{time.perf_counter() - self._began} {pace} {os.getpid()}\n")
            self._left = int(self._orders.readline() or 0)
            self.is_over = self._left == 0
            self._began = time.perf_counter()


def _queued_seconds() -> float:
    """How long this thread has been ready to run while others had the cores."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        return 0.0
