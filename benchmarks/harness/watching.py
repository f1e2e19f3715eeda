"""Runs failing jobs side by side, and notes what the CLI says of each, live and at its end."""

import http.server
import json
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.diagnosis import diagnose
from benchmarks.harness.failing import Failing
from benchmarks.harness.scoring import Json
from tests.support.stack import TRIMTAB, Shell
from trimtab_core import proc

# Importing a framework takes a core, and what follows mostly waits.
_STARTING_AT_ONCE = 2
_START_SECONDS = 180
_PATIENCE_SECONDS = 300
_STOP_SECONDS = 60


@dataclass
class Watcher:
    shell: Shell
    python: str
    folder: Path
    environment: dict[str, str] = field(default_factory=lambda: {"OMP_NUM_THREADS": "1"})

    def __post_init__(self) -> None:
        self._starting = threading.Semaphore(_STARTING_AT_ONCE)
        # For each job, when each cause was first announced.
        self._announced: defaultdict[str, dict[str, float]] = defaultdict(dict)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Follows the events, which costs less than asking about each job, and serves downloads."""
        with (
            self.shell.spawn(
                TRIMTAB, "events", "--type", "job", "--json", stderr=subprocess.DEVNULL
            ) as events,
            http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Trickle) as server,
            # For what the jobs leave behind, such as the dumps of a hang.
            tempfile.TemporaryDirectory(prefix="trimtab-") as scratch,
        ):
            self.environment["TMPDIR"] = scratch
            self.environment["WEIGHTS_URL"] = f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, daemon=True).start()
            threading.Thread(target=self._note, args=[events.stdout], daemon=True).start()
            yield
            server.shutdown()

    def watch(self, name: str, case: Failing) -> Json:
        """Leaves the job's error output in its folder."""
        folder, announced = self.folder / name, self._announced[name]
        folder.mkdir(parents=True)
        limit = ["--memory", case.memory] if case.memory else []
        command = [TRIMTAB, "run", "--name", name, *limit, "--", *case.command(self.python)]
        environment = self.environment | ({"SLURM_JOB_ID": "1"} if case.under_slurm else {})
        self._starting.acquire()
        with (
            (folder / "stderr").open("w") as errors,
            self.shell.spawn(
                *command, env=environment, cwd=folder, stdout=subprocess.DEVNULL, stderr=errors
            ) as job,
        ):
            _wait(job, (folder / "began.json").exists, _START_SECONDS)
            self._starting.release()
            began = {"time": time.time(), "pid": job.pid}
            with suppress(FileNotFoundError):
                began = json.loads((folder / "began.json").read_text())
            if case.sent and job.poll() is None:
                os.kill(job.pid if case.rank is None else began["pid"], case.sent)
            _wait(job, lambda: case.cause == "hang" and "hang" in announced, _PATIENCE_SECONDS)
            live = diagnose(self.shell, name) if job.poll() is None else None
            _stop(job)
        ended = time.time()
        return {
            "status": job.returncode,
            "live": live,
            "final": diagnose(self.shell, name),
            "announced_after": {cause: at - began["time"] for cause, at in announced.items()},
            "ended_after": ended - began["time"],
        }

    def _note(self, lines: Iterator[str]) -> None:
        with suppress(ValueError):  # The stream is closed at the end.
            for event in map(json.loads, lines):
                announced = self._announced[event["subject"].partition("/")[2]]
                for finding in event["data"].get("findings", ()):
                    announced.setdefault(finding["cause"], time.time())


class _Trickle(http.server.BaseHTTPRequestHandler):
    """Sends 4 KiB a second, for as many seconds as the path says."""

    def do_GET(self) -> None:
        seconds = int(self.path.lstrip("/"))
        self.send_response(200)
        self.send_header("Content-Length", str(seconds * 4096))
        self.end_headers()
        for _ in range(seconds):
            self.wfile.write(bytes(4096))
            time.sleep(1)

    def log_request(self, *status: object, **size: object) -> None:
        """Keeps requests out of the benchmark's table."""


def _wait(job: "subprocess.Popen[str]", is_done: Callable[[], bool], seconds: float) -> None:
    until = time.monotonic() + seconds
    while job.poll() is None and not is_done() and time.monotonic() < until:
        time.sleep(0.2)


def _stop(job: "subprocess.Popen[str]") -> None:
    """As a scheduler does. torchrun's ranks have sessions of their own, so each is killed too."""
    if job.poll() is None:
        processes = [each for pid in proc.descendants(job.pid) if (each := proc.read_process(pid))]
        job.terminate()
        _wait(job, lambda: False, _STOP_SECONDS)
        for before in processes:
            now = proc.read_process(before.pid)
            if now and now.start_ticks == before.start_ticks:
                with suppress(ProcessLookupError):
                    os.kill(now.pid, signal.SIGKILL)
