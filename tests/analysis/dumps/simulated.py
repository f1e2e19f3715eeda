"""A job with tensor, pipeline and expert parallelism, which leaves dumps as NCCL's recorder does.

Each host enqueues ahead of its device, and a device finishes an operation once every member has it
at the head of its queue.
"""

import itertools
import json
import pickle
import random
from collections import Counter
from dataclasses import dataclass, replace

_FRAMES = [
    {"name": "all_reduce", "filename": "/env/site-packages/torch/distributed/c10d.py", "line": 9},
    {"name": "train_step", "filename": "/home/ada/train.py", "line": 31},
    {"name": "<module>", "filename": "/home/ada/train.py", "line": 80},
]


@dataclass(frozen=True)
class Call:
    group: str
    name: str
    peer: int | None = None
    size: int = 64
    dtype: str = "BFloat16"


class Job:
    def __init__(self, tensor=2, data=2, stages=2, *, steps=4, seed=0):
        self.chance = random.Random(seed)
        places = list(itertools.product(range(stages), range(data), range(tensor)))
        self.ranks = range(len(places))
        self.members, self.kinds = {}, {}
        self.groups = [{} for _ in places]
        for kind, shared in {"default_pg": (), "TP": (0, 1), "PP": (1, 2), "EP": (0,)}.items():
            for key in sorted({tuple(place[axis] for axis in shared) for place in places}):
                name = str(len(self.members))
                ranks = [r for r, p in enumerate(places) if tuple(p[a] for a in shared) == key]
                self.members[name], self.kinds[name] = ranks, kind
                for rank in ranks:
                    self.groups[rank][kind] = name
        self.programs = [self._step(rank) * steps for rank in self.ranks]
        # How many calls each host and each device gets through at most.
        self.host_stops = [len(each) for each in self.programs]
        self.device_stops = list(self.host_stops)
        # How many of its last finished calls a rank has not noticed.
        self.unnoticed = Counter()
        self.done = [0 for _ in places]
        self._lead = [self.chance.randint(1, 12) for _ in places]

    def _step(self, rank):
        own = self.groups[rank]
        layer = [
            Call(own["TP"], "_all_gather_base"),
            Call(own["EP"], "all_to_all", size=self.chance.randint(1, 99)),
            Call(own["TP"], "_reduce_scatter_base"),
        ]
        calls = []
        for pipeline in (self.members[own["PP"]], self.members[own["PP"]][::-1]):
            at = pipeline.index(rank)
            receives = [Call(own["PP"], "recv", peer) for peer in pipeline[:at][-1:]]
            sends = [Call(own["PP"], "send", peer) for peer in pipeline[at + 1 :][:1]]
            calls += [*receives, *layer, *layer, *sends] * 2
        return [*calls, Call(own["default_pg"], "all_reduce")]

    def somewhere(self, rank, name=None):
        """The index of one of the rank's calls, in neither the first step nor the last."""
        program = self.programs[rank]
        middle = range(len(program) // 4, len(program) * 3 // 4)
        return self.chance.choice([at for at in middle if name in (None, program[at].name)])

    def change(self, rank, at, **fields):
        self.programs[rank][at] = replace(self.programs[rank][at], **fields)

    def run(self):
        while any(self._advance(rank) for rank in self.ranks):
            pass
        return self

    def _head(self, rank):
        can_run = self.done[rank] < min(self.host_stops[rank], self.device_stops[rank])
        return self.programs[rank][self.done[rank]] if can_run else None

    def _advance(self, rank):
        if (call := self._head(rank)) is None:
            return False
        if call.peer is None:
            ranks = self.members[call.group]
            is_uneven = call.name == "all_to_all"
            heads = [self._head(each) for each in ranks]
            is_met = all(
                h and (replace(h, size=call.size) if is_uneven else h) == call for h in heads
            )
        else:
            ranks = [rank, call.peer]
            answer = "recv" if call.name == "send" else "send"
            is_met = self._head(call.peer) == Call(call.group, answer, rank)
        for each in ranks:
            self.done[each] += is_met
        return is_met

    def dump(self, rank, *, only_active=False, buffer=2000, start_seconds=1e9):
        enqueued = min(self.host_stops[rank], self.done[rank] + self._lead[rank])
        noticed = self.done[rank] - self.unnoticed[rank]
        # A rank's own numbers for its groups depend on how many others it is in.
        ids = {name: n and n + rank % 3 for n, name in enumerate(self.groups[rank].values())}
        counts, statuses, entries = Counter(), {}, []
        for at, call in enumerate(self.programs[rank][:enqueued]):
            is_transfer, ranks = call.peer is not None, self.members[call.group]
            counts[call.group, is_transfer] += 1
            status = statuses.setdefault(str(ids[call.group]), {"last_completed_collective": -1})
            status["last_enqueued_collective"] = counts[call.group, is_transfer]
            if at < noticed:
                status["last_completed_collective"] = counts[call.group, is_transfer]
            arrow = "->" if call.name == "send" else "<-"
            ends = f" {ranks.index(rank)}{arrow}{ranks.index(call.peer)}" if is_transfer else ""
            entries.append(
                {
                    "pg_id": ids[call.group],
                    "process_group": (call.group, self.kinds[call.group]),
                    "collective_seq_id": counts[call.group, False],
                    "p2p_seq_id": counts[call.group, True],
                    "is_p2p": is_transfer,
                    "profiling_name": f"nccl:{call.name}{ends}",
                    "input_sizes": [[call.size]],
                    "input_dtypes": [call.dtype],
                    "state": "completed" if at < noticed else "scheduled",
                    "retired": at < noticed,
                    "time_created_ns": int(start_seconds * 1e9) + at * 10**6,
                    "timeout_ms": 600_000,
                    "frames": _FRAMES,
                }
            )
        return {
            "version": "2.10",
            "pg_config": {
                name: {"name": name, "desc": kind, "ranks": str(self.members[name])}
                for kind, name in self.groups[rank].items()
            },
            "pg_status": statuses,
            "entries": [
                each for each in entries[-buffer:] if not (only_active and each["retired"])
            ],
        }

    def write(self, folder, ranks=None, *, name="nccl_trace_rank_{}", **options):
        folder.mkdir(exist_ok=True)
        for rank in self.ranks if ranks is None else ranks:
            dump = self.dump(rank, **options)
            protocol = self.chance.randint(2, 5)
            is_json = name.endswith(".json")
            data = json.dumps(dump).encode() if is_json else pickle.dumps(dump, protocol)
            (folder / name.format(rank)).write_bytes(data)
        return folder
