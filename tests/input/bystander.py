"""Reads back through the CLI, the console and the HTTP routes, and notes whatever is amiss."""

import asyncio
import json
import re
import traceback
from contextlib import contextmanager

import nats

from tests.input.odd import CANARY
from tests.support import attribution
from tests.support.backlog import is_handled
from tests.support.console import CONSOLE, Visitor
from tests.support.inline import InlineShell
from tests.support.waiting import eventually
from trimtab_core.rpc.discovery import SERVICES

_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202e]")
_PROCESSES = (*(service.name for service in SERVICES), CONSOLE)


def strict_json(text):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


class Bystander:
    def __init__(self, stack):
        self.problems = []
        self.visitor = Visitor.admin(stack)
        self._stack, self._shell = stack, InlineShell(stack)
        self._logged = {name: len(stack.log(name)) for name in _PROCESSES}

    @contextmanager
    def watching(self, what):
        """A failure is noted rather than raised, so that one run shows them all."""
        try:
            yield
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            self.problems.append(
                f"{error!r:.300} at {place.filename}:{place.lineno}, after "
                f"{what() if callable(what) else what}"
            )

    def cli(self, *arguments, statuses=(0, 2)):
        """Returns what the command printed, parsed if that is JSON."""
        done = self._shell.cli(*arguments, status=None, cwd=self._stack.home.parent)
        status, output, errors = done.returncode, done.stdout, done.stderr
        assert status in statuses, (arguments, status, errors)
        assert "internal error" not in errors, (arguments, errors)
        assert not _CONTROL.search(output + errors), (arguments, "control codes")
        if "--json" in arguments and not status:
            lines = output.splitlines() if "--no-follow" in arguments else [output]
            return [None, *map(strict_json, lines)][-1]
        return output

    def page(self, path, **query):
        answer = self.visitor.get(path, **query)
        assert answer.status < 500, (path, answer.status)
        assert b"<script>1" not in answer.body or path in ("/download/log", "/download/trials")
        return answer

    def show(self, commands, pages, **query):
        for command in commands:
            self.cli(*command, statuses=[0])
            self.cli(*command, "--json", statuses=[0])
        for path in pages:
            assert self.page(path, **query).status == 200

    def show_job(self, name):
        commands = [("diagnose", name), ("trace", "show", name)]
        self.show(commands, ["/job"], name=name)
        self.cli("advise", name, statuses=(0, 1, 2))
        self.page("/download/trace", name=name)

    def show_experiment(self, name):
        commands = [("get", "experiment"), ("get", "trials")]
        pages = ["/experiment", "/download/trials"]
        self.show([(*each, name) for each in commands], pages, name=name)
        self.cli("get", "experiment", name, "-o", "yaml")
        self.cli("logs", name, "--json")

    def show_lists(self):
        kinds = ("experiments", "benchmarks", "benchmarkoperators")
        events = ("events", "--no-follow", "--since", "15s"), ("events", "--dead-letters")
        lists = [("jobs",), ("top", "--once"), ("advise", "--all"), *(("get", k) for k in kinds)]
        for command in (*lists, *events):
            with self.watching(command):
                self.cli(*command, statuses=[0])
                self.cli(*command, "--json", statuses=[0])
        for path in ("/", "/jobs", "/nodes", "/experiments", "/benchmarks"):
            with self.watching(path):
                assert self.page(path).status == 200
        with self.watching("Prometheus"):
            strict_json(attribution.fetch(self._stack, attribution.DISCOVERY))
            attribution.samples(attribution.fetch(self._stack, attribution.STATE))
            for service in SERVICES:
                address = self._stack.address(service.name, "http")
                attribution.samples(attribution.fetch(self._stack, "/metrics", address=address))

    def assert_all_is_well(self):
        asyncio.run(self._until_events_are_handled())
        self.show_lists()
        for name, start in self._logged.items():
            failures = self._stack.log(name)[start:].split("Traceback (most recent call last)")[1:]
            self.problems += {f"{name}: {_last_lines(failure)}" for failure in failures}
            assert self._stack.process(name)["restarts"] == 0
        assert not self.problems, "\n".join(self.problems)
        folder = self._stack.home.parents[2]
        assert not list(folder.rglob(CANARY))
        assert not [path for path in folder.rglob("up*") if self._stack.home not in path.parents]

    async def _until_events_are_handled(self):
        async with await nats.connect(self._stack.nats_url) as connection:
            await eventually(lambda: is_handled(connection))


def _last_lines(failure):
    found = re.search(r'(File "[^\n]*)\n(?:    [^\n]*\n)*(\w[^\n]{0,200})', failure)
    return " ".join(found.groups()) if found else failure[:300]
