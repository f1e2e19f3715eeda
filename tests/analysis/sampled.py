"""Simulated ranks, sampled as the probe samples them and kept as the uplink keeps them."""

import random
from collections import Counter
from dataclasses import dataclass

from trimtab import signals
from trimtab.uplink.profile import RankProfile
from trimtab_analysis import check_profile
from trimtab_core.frames import AFTER_FORWARD, INTERPRETING
from trimtab_protos.native import collector as native

SECOND = 10**9
LOOP = "<module>:90 main:40"
COUNTED = {
    "evaluation": signals.EVALUATIONS,
    "checkpoint": signals.SAVES,
    "compilation": signals.COMPILATIONS,
}


@dataclass
class Doing:
    """`stack` has the user's frames as `name:line`, a library's by name, and C's as `name()`."""

    seconds: float
    path: str
    stack: str
    state: int = 0


def passes(scale=1.0, backward=1.0):
    """A healthy step of 100 ms."""
    return [
        Doing(0.002 * scale, "loading", f"{LOOP} torch.utils.data.__next__ __getitem__:12"),
        Doing(0.018 * scale, "step/forward", f"{LOOP} forward:20 attend:25 torch.bmm()"),
        Doing(0.012 * scale, "step/forward", f"{LOOP} forward:21 torch.nn.Linear.forward"),
        Doing(0.011 * scale, "step", "<module>:90 main:41 my_loss:30 torch.exp()", AFTER_FORWARD),
        Doing(0.047 * scale * backward, "step/backward", "<module>:90 main:42 torch.backward"),
        Doing(0.008 * scale, "step/optimizer", "<module>:90 main:43 torch.optim.Adam.step"),
        Doing(0.002 * scale, "", "<module>:90 main:44 print()", INTERPRETING),
    ]


def frame(text):
    name, _, line = text.partition(":")
    if line:
        return (name, "/home/ada/train.py", int(line), "", name)
    name = text.removesuffix("()")
    library = "native" if text.endswith("()") else name.partition(".")[0]
    return (name.rpartition(".")[2], f"/lib/{library}.py", 1, library, name)


def profile(step, steps=300, *, work=lambda n: 64, seed=0, counts=(), start=0, **about):
    """`step(n)` lists what step n does, and `counts` are signals for each second."""
    chance, kept, frames = random.Random(seed), RankProfile(start * SECOND), {}
    clock = next_sample = (start + 5) * SECOND
    piece = None
    for number in range(1, steps + 1):
        piece = piece or {"start_ns": clock, "first_step": number, "steps": 0}
        spent, counted = (
            piece.setdefault("spent_ns", Counter()),
            piece.setdefault("signals", Counter()),
        )
        samples, known = piece.setdefault("samples", []), piece.setdefault("known", len(frames))
        for doing in step(number):
            duration = round(doing.seconds * chance.lognormvariate(0, 0.04) * SECOND)
            stack = [frames.setdefault(frame(each), len(frames)) for each in doing.stack.split()]
            clock += duration
            spent[doing.path] += duration
            counted.update(signal for name, signal in COUNTED.items() if doing.path == name)
            while next_sample < clock:
                samples.append((next_sample, SECOND // 30, doing.path, doing.state, stack))
                next_sample += round(chance.uniform(0.7, 1.3) * SECOND / 30)
        counted.update({signals.WORK: work(number), signals.WORK_SQUARED: work(number) ** 2})
        piece |= {"end_ns": clock, "last_step": number, "steps": piece["steps"] + 1}
        seconds = (clock - piece["start_ns"]) / SECOND
        if seconds >= 0.4 or number in (1, steps):
            for signal, value in dict(counts).items():
                value = value(number) if callable(value) else value
                counted[signal] = value * (seconds if signal.combine == "sum" else 1)
            del piece["samples"], piece["known"]
            slices = [piece | {"signals": list(counted.items())}]
            new = list(frames)[known:]
            kept.add(
                {
                    "frames": new,
                    "slices": slices,
                    "open_slice": None,
                    "samples": samples,
                    "modes": [],
                }
            )
            piece = None
    message = native.Profile()
    kept.fill(message, 0)
    message.MergeFrom(native.Profile(**{"attempt": 1, "host": "node", **about}))
    check_profile(message)
    return message


def in_lockstep(*ranks, steps=300, **options):
    """Each rank is a `step` function, or one with its own options. All wait for the slowest."""
    ranks = [each if isinstance(each, tuple) else (each, {}) for each in ranks]

    def with_wait(step, number):
        longest = max(sum(doing.seconds for doing in other(number)) for other, _ in ranks)
        wait = 0.003 + longest - sum(doing.seconds for doing in step(number))
        waiting = "<module>:90 main:42 torch.backward"
        return [*step(number), Doing(wait, "step/backward/communication", waiting)]

    return [
        profile(
            lambda number, step=step: with_wait(step, number),
            steps,
            **{"seed": rank, "rank": rank, "host": f"node-{rank}"} | options | own,
        )
        for rank, (step, own) in enumerate(ranks)
    ]
