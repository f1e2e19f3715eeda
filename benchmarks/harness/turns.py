"""A copy of a job that steps only in its turn, and is frozen with its watcher in between."""

import os
import select
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.harness.truth import read_steps
from tests.support.stack import Shell

_PATIENCE_SECONDS = 180


def family(pid: int) -> list[psutil.Process]:
    """Parents first. A process group would miss the children that start sessions of their own."""
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


class Copy:
    def __init__(self, process: "subprocess.Popen[str]", out: Path, orders: int, answers: int):
        self.process, self.out, self._orders, self._answers = process, out, orders, answers
        self.members: list[psutil.Process] = []
        self.watchers: list[psutil.Process] = []

    def warm_up(self) -> float:
        """Returns the seconds of a step."""
        _, pace, pid = self._answer()
        self.members = family(self.process.pid)
        job = family(int(pid))
        self.watchers = [each for each in self.members if each not in job]
        self.freeze()
        return float(pace)

    def take_turn(self, steps: int) -> float:
        self.thaw()
        os.write(self._orders, f"{steps}\n".encode())
        seconds = float(self._answer()[0])
        self.freeze()
        return seconds

    def finish(self) -> float:
        """Returns the seconds from the last step to the outermost process's end."""
        self.thaw()
        began = time.perf_counter()
        os.write(self._orders, b"0\n")
        if self.process.wait(_PATIENCE_SECONDS):
            raise self._failure()
        return time.perf_counter() - began

    def losses(self) -> list[str]:
        return [step["loss"] for step in read_steps(self.out, 0)]

    def freeze(self) -> None:
        self._signal(self.members, signal.SIGSTOP)
        # A watcher may have started a helper since.
        self.members = family(self.process.pid)
        self._signal(self.members, signal.SIGSTOP)

    def thaw(self) -> None:
        self._signal(self.members[::-1], signal.SIGCONT)

    def kill(self) -> None:
        self._signal(self.members, signal.SIGKILL)

    @staticmethod
    def _signal(processes: Sequence[psutil.Process], number: signal.Signals) -> None:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _answer(self) -> list[str]:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not select.select([self._answers], [], [], 2)[0]:
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self._failure()
        return os.read(self._answers, 4096).decode().split()

    def _failure(self) -> RuntimeError:
        errors = (self.out / "stderr").read_text()[-2000:]
        return RuntimeError(f"{self.out.name} stopped, with status {self.process.poll()}\n{errors}")


@contextmanager
def started(shell: Shell, command: Sequence[str], out: Path, env: dict[str, str]) -> Iterator[Copy]:
    out.mkdir(parents=True)
    with ExitStack() as alive:
        fifos = []
        for name in ("orders", "answers"):
            os.mkfifo(out / name)
            # Opened both ways, so that neither end waits for the other.
            fifos.append(os.open(out / name, os.O_RDWR))
            alive.callback(os.close, fifos[-1])
        errors = alive.enter_context((out / "stderr").open("w"))
        process = alive.enter_context(
            shell.spawn(*command, env=env, cwd=out, stdout=subprocess.DEVNULL, stderr=errors)
        )
        copy = Copy(process, out, *fifos)
        alive.callback(copy.kill)
        yield copy
