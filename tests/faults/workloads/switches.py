"""Changes to jobs' switches, each followed by subscribers of both APIs.

A change is tried once, and signed with a name of its own. So an acknowledged one must be in the
history once, and one that failed at most once.
"""

import asyncio
import time
import uuid
from contextlib import suppress

import trimtab_protos as clusterd
from tests.faults.workloads.base import PAUSE_SECONDS, Workload, data_of, not_once
from trimtab.errors import UnavailableError
from trimtab_cli.local.suite import MONGODB
from trimtab_core.rpc.discovery import COLLECTOR, SWITCH
from trimtab_protos.trimtab.collector import v1 as collector
from trimtab_protos.trimtab.switch import v1 as api

# Fewer than the 200 that a job's history keeps.
_CHANGES_PER_JOB = 150


class Board:
    """One job's ledger."""

    def __init__(self, job):
        self.job, self.run_id = job, str(uuid.uuid4())
        self.tried, self.acknowledged = [], []
        # What each of two ranks was sent, as revisions with their signatures.
        self.sent = [[], []]
        self.clusterd_holds = None

    def is_held(self, state):
        revisions = [sent[-1][0] if sent else -1 for sent in self.sent]
        # A change that had failed may land later, and is then the latest.
        is_overtaken = max(revisions) > state.revision
        has_value = self.clusterd_holds == _step_switch(state)
        return min(revisions) >= state.revision and (has_value or is_overtaken)


class Switches(Workload):
    needs = frozenset({SWITCH.name, COLLECTOR.name, MONGODB})

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.boards = []

    async def work(self):
        async with asyncio.TaskGroup() as group:
            subscribers = []
            while not self.stopping:
                board = await self._new_job()
                follows = [self._as_clusterd, *(self._as_rank(rank) for rank in range(2))]
                subscribers += [group.create_task(self._subscribe(board, f)) for f in follows]
                while not self.stopping and len(board.tried) < _CHANGES_PER_JOB:
                    await self._change(board)
            for board in self.boards:
                await self._change(board)
            for subscriber in subscribers:
                subscriber.cancel()

    async def _new_job(self):
        board = Board(f"faults/switched-{len(self.boards)}")
        member = collector.Member(board.run_id, owner=True)
        joining = collector.JoinRequest(board.job, board.run_id, member)
        await self.insist(COLLECTOR, collector.ReportsStub, "join", joining)
        await self.insist(
            COLLECTOR, collector.ReportsStub, "leave", collector.LeaveRequest(member.id)
        )
        self.boards.append(board)
        return board

    async def _change(self, board):
        """If it is acknowledged, this returns once every subscriber holds it."""
        began, signature = time.time(), f"change {len(board.tried)}"
        on = len(board.acknowledged) % 2 == 0
        board.tried.append(signature)
        request = api.SetSwitchesRequest(board.job, ["Step"], on, changed_by=signature)
        status = await self.attempt(SWITCH, api.TraceSwitchesStub, "set_switches", request)
        if status is not None:
            board.acknowledged.append(signature)
            self.counts.update(["acknowledged writes", "switch changes"])
            while not board.is_held(status.state):
                self.last_error = f"a subscriber of {board.job} lacks {signature}"
                await asyncio.sleep(PAUSE_SECONDS / 2)
            self.confirmed_at = began
        await asyncio.sleep(2 * PAUSE_SECONDS)

    async def _subscribe(self, board, follow):
        # A connection of its own, so that subscribers spread over the replicas.
        link = self.new_link(SWITCH)
        try:
            while True:
                with suppress(UnavailableError):
                    await follow(board, link)
                await asyncio.sleep(3 * PAUSE_SECONDS)
        finally:
            link.close()

    async def _as_clusterd(self, board, link):
        with link.call(clusterd.TrainingDataTraceStub, timeout=None) as stub:
            request = clusterd.ProfilingClientInfo(board.run_id)
            async for reply in stub.subscribe_data_trace_switch(request):
                board.clusterd_holds = reply.profiling_switch.step

    def _as_rank(self, rank):
        async def follow(board, link):
            request = api.WatchRequest(board.run_id, f"{board.run_id}-{rank}", rank, 2)
            with link.call(api.TraceSwitchesStub, timeout=None) as stub:
                async for reply in stub.watch(request):
                    board.sent[rank].append((reply.state.revision, reply.state.changed_by))

        return follow

    async def audit(self, client, events):
        changed = data_of(events, "switch.changed")
        for board in self.boards:
            history = await client.trace_history(board.job)
            stored = [(state.revision, state.changed_by) for state in history]
            signatures = [signature for _, signature in stored]
            may_be_there = set(board.tried) & set(signatures)
            told = [(c["revision"], c["changed_by"]) for c in changed if c["job"] == board.job]
            for problem in (
                *not_once(
                    f"changes of {board.job}", {*board.acknowledged, *may_be_there}, signatures
                ),
                *not_once(f"switch.changed of {board.job}", stored, told),
            ):
                yield problem
            for sent in board.sent:
                if sent != sorted(sent) or not set(sent) <= {(0, ""), *stored}:
                    yield f"a subscriber of {board.job} was sent what is not in the history"
                if sent[-1] != stored[0]:
                    yield f"a subscriber of {board.job} holds {sent[-1]}, not {stored[0]}"
            if board.clusterd_holds != _step_switch(history[0]):
                yield f"ClusterD's subscriber of {board.job} holds {board.clusterd_holds}"


def _step_switch(state):
    return "on" if any(each.on for each in state.switches if each.name == "Step") else "off"
