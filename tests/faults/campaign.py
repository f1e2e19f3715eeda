"""Runs the mixed load through rounds of faults, and then audits it."""

import asyncio
import signal
import time
from collections import Counter
from contextlib import ExitStack

import trimtab
from tests.faults.installation import SERVICE_ROLES
from tests.faults.schedule import FREEZE, LEADER, RESTART, WIPE
from tests.faults.workloads.attributions import Attributions
from tests.faults.workloads.base import PATIENCE_SECONDS
from tests.faults.workloads.events import Events
from tests.faults.workloads.experiments import Experiments
from tests.faults.workloads.incidents import Incidents
from tests.faults.workloads.metrics import Metrics
from tests.faults.workloads.runs import Runs
from tests.faults.workloads.switches import Switches
from tests.faults.workloads.tokens import Tokens
from tests.faults.workloads.totals import Totals
from tests.faults.workloads.trainer import Trainer
from tests.support.waiting import wait_for
from trimtab.errors import UnavailableError
from trimtab_cli.local.suite import NATS

_WORKLOADS = (
    Runs,
    Trainer,
    Metrics,
    Switches,
    Attributions,
    Experiments,
    Events,
    Tokens,
    Totals,
    Incidents,
)


class Campaign:
    def __init__(self, installation):
        self.installation = installation
        self.faults = 0
        self.cuts = Counter()
        self.workloads = {kind: kind(installation) for kind in _WORKLOADS}
        self._running = []
        self._started_at = time.time()

    def run(self, rounds):
        for workload in self.workloads.values():
            self._running.append(self.installation.in_background(workload.run()))
        self._wait_for_progress()
        for each in rounds:
            self._inflict(each)
        for workload in self.workloads.values():
            workload.stopping = True
        for running in self._running:
            running.result(PATIENCE_SECONDS)

    def problems(self):
        """Where the installation and the ledgers differ now."""
        return asyncio.run(self._audit())

    def lasting_problems(self):
        """Those that are left once late events have had time to arrive."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            try:
                if not self.problems():
                    return []
            except UnavailableError:
                pass
            time.sleep(2)
        return self.problems()

    def summary(self):
        counts = sum((workload.counts for workload in self.workloads.values()), self.cuts)
        done = ", ".join(f"{count} {what}" for what, count in counts.items())
        return f"{self.faults} faults in {time.time() - self._started_at:.0f} s: {done}"

    def _inflict(self, planned):
        installation = self.installation
        victims = {
            installation.leader(role) if node == LEADER else installation.nodes[role][node]: kind
            for kind, role, node in (each[:3] for each in planned.faults if not each.peer)
        }
        cuts = [each for each in planned.faults if each.peer]
        lacking = {
            node.role
            for node, kind in victims.items()
            if not installation.replicated
            or (kind == FREEZE and node.role in SERVICE_ROLES and not planned.until_clients_move)
        }
        lacking |= {NATS if cut.peer == NATS else cut.role for cut in cuts}
        names = [f"{kind} {node.name}" for node, kind in victims.items()]
        names += [f"{cut.kind} between {cut.role} and {cut.peer}" for cut in cuts]
        print(f"{time.strftime('%T')} {', '.join(names)}", end="", flush=True)
        began = time.time()
        with ExitStack() as mending:
            were_felt = [self._cut(cut, mending) for cut in cuts]
            for node, kind in victims.items():
                mending.callback(_break(node, kind))
            time.sleep(planned.seconds)
            self._wait_for_progress(lacking)
            if planned.until_felt:
                wait_for(lambda: all(was() for was in were_felt), seconds=PATIENCE_SECONDS)
            self.cuts.update(
                {"cuts": len(cuts), "cuts that met traffic": sum(was() for was in were_felt)}
            )
        mended = time.time()
        self.faults += len(planned.faults)
        installation.wait_until_healthy()
        self._wait_for_progress()
        print(f": {mended - began:.1f} s, and well {time.time() - mended:.1f} s later", flush=True)

    def _cut(self, cut, mending):
        """Returns what tells whether the cut has met any traffic."""
        relay, run = self.installation.relays[cut.role, cut.peer], self.installation.in_background
        before = relay.felt[cut.kind]
        run(relay.cut(cut.kind)).result()
        mending.callback(lambda: run(relay.mend()).result())
        return lambda: relay.felt[cut.kind] > before

    def _wait_for_progress(self, lacking=frozenset()):
        """Until each workload that needs none of `lacking` has done something that began now."""
        now = time.time()
        able = [each for each in self.workloads.values() if not lacking & each.needs]

        def stuck():
            for running in self._running:
                if running.done():
                    running.result()
            return [f"{type(w).__name__} ({w.last_error})" for w in able if w.confirmed_at < now]

        try:
            wait_for(lambda: not stuck(), seconds=PATIENCE_SECONDS)
        except AssertionError as error:
            raise AssertionError(f"no progress in {stuck()}") from error

    async def _audit(self):
        async with self.installation.client(trimtab.AsyncClient) as client:
            since = time.time() - self._started_at + 60
            stream = [each async for each in client.events(since_seconds=since, follow=False)]
            # An event may come twice, with the same id.
            events = list({each["id"]: each for each in stream}.values())
            found = [f"set aside: {each.reason}" for each in await client.dead_letters()]
            for workload in self.workloads.values():
                found += [problem async for problem in workload.audit(client, events)]
        for role in SERVICE_ROLES:
            for node in self.installation.nodes[role]:
                lines = node.log.read_text().splitlines()
                found += [
                    f"{node.name} logged: {line}"
                    for line in lines
                    if " error " in line[:60].lower()
                ]
        return found


def _break(node, kind):
    """Returns what mends it."""
    if kind == FREEZE:
        node.process.send_signal(signal.SIGSTOP)
        return lambda: node.process.send_signal(signal.SIGCONT)
    node.end(signal.SIGTERM if kind == RESTART else signal.SIGKILL)
    if kind == WIPE:
        node.erase()
    return node.start
