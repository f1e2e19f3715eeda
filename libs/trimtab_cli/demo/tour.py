"""Runs the real commands one after another, showing each before its output."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import trimtab
from trimtab_cli.output import say
from trimtab_cli.show.speedups import speedup_json
from trimtab_core.errors import NotFoundError, UnavailableError, WrongStateError
from trimtab_core.switches import AUTO_TRACE_VARIABLE
from trimtab_present.events import describe_event
from trimtab_present.wording import counted
from trimtab_protos.trimtab.collector.v1 import Progress

JOB = "demo/spirals"
WORKERS = 2
_TRAIN = (sys.executable, "-m", "trimtab_cli.demo.train")
_PATIENCE_SECONDS = 150
_HEALTHY_STEPS = 50
_THE_LOOP = ("job.degraded", "switch.changed", "job.diagnosed")
_TRIALS = 6
_NEXT = (
    ("trimtab run -- python train.py", "get the verdict on a script of your own, with no edit"),
    ("trimtab speedup -- python train.py", "make it faster, and see the proof"),
    (f"trimtab trace export {JOB} -o trace.json", "see the spans in ui.perfetto.dev"),
    ("trimtab get experiments", "look into the searches"),
    ("trimtab down", "stop the services; the data stays"),
)


class Tour:
    def __init__(self, client: trimtab.Client) -> None:
        self._client = client
        self._started = time.time()
        self._experiment = f"{JOB}-{time.strftime('%Y%m%d-%H%M%S')}"

    def run(self) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(prefix="trimtab-") as folder:
            self._train(Path(folder, "enough"), Path(folder, "slow"))
        self._heading("4. Advice for its next run")
        self._command("advise", JOB)
        self._tune()
        self._events()
        speedup = self._speed_up()
        self._heading(f"That took {time.time() - self._started:.0f} s. What to try next")
        width = max(len(command) for command, _ in _NEXT)
        for command, purpose in _NEXT:
            say(f"  {command:<{width}}  # {purpose}")
        return {
            "job": self._client.job(JOB),
            "diagnosis": self._client.diagnose(JOB),
            "advice": self._client.advise(JOB),
            "experiment": self._experiment,
            "speedup": speedup,
        }

    def _train(self, stop_file: Path, slow_file: Path) -> None:
        self._heading(f"1. Track a job: a small network learning on {WORKERS} worker processes")
        with suppress(NotFoundError):  # An earlier demo may have been cut short while tracing.
            self._client.trace_off(JOB, wait_seconds=0)
        request = ("--name", JOB, "--cpu", "4", "--memory", "2Gi")
        train: tuple[str, ...] = (*_TRAIN, f"--workers={WORKERS}", "--samples=0", "--device-ms=30")
        train += (f"--slow-if={slow_file}", f"--until={stop_file}")
        with self._start("run", *request, "--", *train, background=True) as job:
            try:
                self._wait(
                    job, lambda: len(self._client.trace_status(JOB).applied_ranks) == WORKERS
                )
                self._wait(job, lambda: self._progress().steps > _HEALTHY_STEPS)
                self._command("jobs", JOB)
                self._slow_down(job, slow_file)
                self._trace(job)
            finally:
                stop_file.touch()
        if job.returncode:
            raise WrongStateError(f"the demo's job ended with status {job.returncode}")

    def _slow_down(self, job: "subprocess.Popen[bytes]", slow_file: Path) -> None:
        self._heading(f"2. Worker {WORKERS - 1} turns slow, and nobody tells Trimtab")
        since, shown = time.time(), set()
        slow_file.touch()

        def is_named_and_untraced() -> bool:
            causes = [finding.cause for finding in self._client.diagnose(JOB).findings]
            switches = self._client.trace_status(JOB).state
            is_tracing = switches is None or any(each.on for each in switches.switches)
            events = list(
                self._client.events(subject=JOB, since_seconds=time.time() - since, follow=False)
            )
            for event in events:
                if event["type"] in _THE_LOOP and event["id"] not in shown:
                    shown.add(event["id"])
                    say(describe_event(event))
            has_told = any(event["type"] == "job.diagnosed" for event in events)
            return "user_code" in causes and has_told and not is_tracing

        self._wait(job, is_named_and_untraced)
        self._command("diagnose", JOB)

    def _trace(self, job: "subprocess.Popen[bytes]") -> None:
        self._heading("3. You can also trace it yourself")
        before = self._progress().spans
        self._command("trace", "on", JOB)
        self._wait(job, lambda: self._progress().spans > before + 100)
        self._command("trace", "off", JOB)
        # Until the ranks have sent what they held, and a further report has brought nothing.
        counts = [self._progress()]
        while len(counts) < 3 or counts[-1].spans != counts[-3].spans:
            self._wait(job, lambda: self._progress().steps > counts[-1].steps)
            counts.append(self._progress())
        totals: dict[str, list[int]] = {}
        for span in self._client.spans(JOB):
            totals.setdefault(span.name, []).append(span.duration_ns)
        say(f"\n{counted(counts[-1].spans - before, 'span')} arrived, and none since. On average:")
        for name, durations in totals.items():
            say(f"  {name:<16}{sum(durations) / len(durations) / 1e6:6.2f} ms")
        say("\nNow the job finishes:")

    def _tune(self) -> None:
        self._heading("5. Find the fastest settings that still learn")
        self._command(
            *("tune", "--name", self._experiment, "--job", JOB),
            *("--param", "batch=32,64,128,256,512,1024", "--param", "dtype=float32,float64"),
            *("--maximize", "samples_per_s", "--limit", "accuracy>=0.9"),
            *("--baseline", "batch=64,dtype=float64", "--trials", str(_TRIALS)),
            *("--parallel", "2", "--confirm", "0"),
            *("--", *_TRAIN, "--batch={batch}", "--dtype={dtype}"),
        )

    def _events(self) -> None:
        self._heading("6. All of it was on the bus")
        say("$ trimtab events", "bold")
        counts = Counter[str]()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        events: list[dict[str, Any]] = []
        while not any(e.get("type") == "experiment.finished" for e in events):
            if time.monotonic() > deadline:
                raise UnavailableError("the events have not come; see `trimtab status`")
            found = self._client.events(since_seconds=time.time() - self._started, follow=False)
            events = [e for e in found if e.get("subject") in (JOB, self._experiment)]
        for event in events:
            counts[event["type"]] += 1
            if counts[event["type"]] <= 2:
                say(describe_event(event))
        say(f"and {sum(max(0, count - 2) for count in counts.values())} more of the same kinds")

    def _speed_up(self) -> dict[str, Any]:
        self._heading("7. A habit slows the job down. Find the cure with no edit, and prove it")
        train = (*_TRAIN, "--workers=1", "--samples=40000", "--collect-every=5")
        self._command("speedup", "--name", JOB, "--", *train)
        own = [each for each in self._client.experiments() if each.speedup and each.job == JOB]
        return speedup_json(max(own, key=lambda each: str(each.created_at)))

    def _progress(self) -> Progress:
        run = self._client.job(JOB).run
        return run.progress if run and run.progress else Progress()

    def _wait(self, job: "subprocess.Popen[bytes]", condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while job.poll() is None and time.monotonic() < deadline:
            with suppress(NotFoundError):
                if condition():
                    return
            time.sleep(0.2)
        raise UnavailableError("the demo's job is not reporting; see `trimtab status`")

    def _heading(self, text: str) -> None:
        say(f"\n{text}", "bold cyan")

    def _command(self, *arguments: str) -> None:
        if status := self._start(*arguments).wait():
            raise WrongStateError(f"`trimtab {arguments[0]}` ended with status {status}")

    def _start(self, *arguments: str, background: bool = False) -> "subprocess.Popen[bytes]":
        shown = ["python" if word == sys.executable else word for word in arguments]
        say(f"$ trimtab {shlex.join(shown)}{' &' if background else ''}", "bold")
        command = [sys.executable, "-P", "-m", "trimtab_cli", *arguments]
        environment = {**os.environ, AUTO_TRACE_VARIABLE: "on"} if background else None
        return subprocess.Popen(command, stdout=sys.stdout, env=environment)
