"""Follows containers' output through the API, across broken connections and restarts."""

import asyncio
import re
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial

from trimtab_core.errors import TrimtabError, UnavailableError
from trimtab_optimizer.engine.runner import Observer
from trimtab_optimizer.runners.kubernetes.pod_status import container_statuses
from trimtab_runtime.kubernetes import POD, Kubernetes, Object
from trimtab_runtime.tasks import Tasks

_STAMP = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(\.\d+)?(Z|[+-]\d\d:\d\d) ")
_LONGEST_LINE_BYTES = 2**20
_RECONNECT_SECONDS = 1.0
_LAST_TRIES = 10
_MOST_FOLLOWED = 32


@dataclass
class _Passed:
    """How far a log was passed on. A new connection starts at a whole second, and repeats lines."""

    stamp: bytes
    # Some runtimes give all the lines of one write the same time.
    lines_with_it: int

    def covers(self, stamp: bytes) -> bool:
        if stamp != self.stamp:
            return stamp < self.stamp
        self.lines_with_it -= 1
        return self.lines_with_it >= 0


class ContainerLog:
    def __init__(
        self, kubernetes: Kubernetes, pod: Object, container: str, write: Callable[[bytes], None]
    ) -> None:
        self.last_words = ""
        self._kubernetes = kubernetes
        self._path = POD.path(pod["metadata"]["namespace"], pod["metadata"]["name"], "log")
        self._container = container
        self._write = write
        # The time of the latest line that was passed on, how many lines had it, and its second.
        self._latest = b""
        self._at_latest = 0
        self._since = ""

    async def follow(self) -> None:
        while True:
            with suppress(TrimtabError):
                await self._copy(follow=True)
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def finish(self) -> None:
        """Pass on the rest of what has been printed. `follow` must not be running."""
        for _ in range(_LAST_TRIES):
            with suppress(UnavailableError):
                return await self._copy(follow=False)
            await asyncio.sleep(_RECONNECT_SECONDS)
        return await self._copy(follow=False)

    async def _copy(self, *, follow: bool) -> None:
        query = {"container": self._container, "timestamps": "true", "sinceTime": self._since}
        chunks = self._kubernetes.stream(self._path, query | {"follow": "true" * follow})
        pending, seen = b"", _Passed(self._latest, self._at_latest)
        async with aclosing(chunks):
            async for chunk in chunks:
                *lines, pending = (pending + chunk).split(b"\n")
                if len(pending) > _LONGEST_LINE_BYTES:
                    lines, pending = [*lines, pending], b""
                self._pass_on(lines, seen)
        if pending and not follow:
            self._pass_on([pending], seen)

    def _pass_on(self, lines: list[bytes], seen: _Passed) -> None:
        new = []
        for line in lines:
            if stamp := _STAMP.match(line):
                if seen.covers(stamp[0]):
                    continue
                if stamp[0] > self._latest:
                    self._latest, self._since = stamp[0], (stamp[1] + stamp[3]).decode()
                    self._at_latest = 0
                self._at_latest += stamp[0] == self._latest
                line = line[stamp.end() :]
            new.append(line + b"\n")
        if new:
            self.last_words = new[-1].decode(errors="replace").strip()[-200:] or self.last_words
            self._write(b"".join(new))


class PodLogs:
    """The output of one run's pods. Only that of the lead pod is read for the result."""

    def __init__(self, kubernetes: Kubernetes, observer: Observer) -> None:
        self.lead = ""
        self._kubernetes = kubernetes
        self._observer = observer
        self._tasks = Tasks()
        self._logs: dict[tuple[str, str], ContainerLog] = {}

    def has_seen(self, pod: str) -> bool:
        return any(name == pod for name, _ in self._logs)

    def lead_with(self, pod: str) -> None:
        """Take the result from this pod, of which nothing may have been read yet."""
        self.lead = pod
        self._observer.read_from(pod)

    def follow(self, pod: Object, source: str) -> None:
        """Follow each of the pod's containers that has started and is not followed yet."""
        name, statuses = pod["metadata"]["name"], container_statuses(pod)
        for status in statuses:
            has_started = "waiting" not in status["state"] or status.get("lastState")
            if not has_started or (name, status["name"]) in self._logs:
                continue
            if len(self._logs) == _MOST_FOLLOWED:
                self._observer.note(f"only {_MOST_FOLLOWED} containers' output is in the log")
                self.lead = "" if self.lead == name else self.lead
                return
            label = "/".join(filter(None, [source, status["name"] * (len(statuses) > 1)]))
            log = ContainerLog(
                self._kubernetes, pod, status["name"], partial(self._output, name, label)
            )
            self._logs[name, status["name"]] = log
            self._tasks.spawn(f"log of pod {name}", log.follow())

    def last_words(self, pod: str) -> str:
        said = [log.last_words for (name, _), log in self._logs.items() if name == pod]
        return next(filter(None, reversed(said)), "")

    async def finish(self) -> None:
        await self.close()
        for (pod, _), log in self._logs.items():
            try:
                await log.finish()
            except TrimtabError as error:
                if pod == self.lead:
                    self._observer.note(f"the end of a pod's output could not be read: {error}")

    async def read_result_from(self, pod: Object) -> None:
        """After `finish`: read all of this pod's output for the result, unless it has led."""
        if (name := pod["metadata"]["name"]) == self.lead:
            return
        self._observer.read_from(name)
        for status in container_statuses(pod):
            try:
                log = ContainerLog(self._kubernetes, pod, status["name"], self._observer.read)
                await log.finish()
            except TrimtabError as error:
                self._observer.note(f"a pod's output could not be read: {error}")

    async def close(self) -> None:
        await self._tasks.close()

    def _output(self, pod: str, source: str, lines: bytes) -> None:
        self._observer.output(source, lines, from_main=pod == self.lead)
