"""Names the user's functions that gained or lost time, each with its line and its library call."""

from collections import defaultdict

import numpy as np

from trimtab_analysis.arrays import Mask
from trimtab_analysis.diff.drift import Split
from trimtab_analysis.diff.ledger import Ledger, Side
from trimtab_protos.trimtab.collector.v1 import FunctionChange, Place, StackTime

_LEAST_SHARE = 0.01
_MOST_CHANGES = 20
# A helper has changed by itself if a second caller shows this much of what the first one does.
_ALSO = 0.3


def changes(ledger: Ledger, split: Split) -> list[FunctionChange]:
    """Largest first. What the noise could account for is left out."""
    least = _LEAST_SHARE * ledger.new.seconds.sum()
    helpers = _changed_helpers(ledger, split)
    named = [
        (entry.helper, "") if entry.helper in helpers
        # Time in no function of the user's goes by its phase.
        else (entry.function, "" if entry.function else entry.phase)
        for entry in ledger.entries
    ]  # fmt: skip
    found = []
    for name in dict.fromkeys(named):
        entries = np.array([each == name for each in named])
        if abs(split.gained[entries].sum()) >= least and split.stands_out(entries):
            found.append(_change(ledger, split, entries, is_helper=name[0] in helpers))
    return sorted(found, key=lambda each: -abs(each.seconds_per_step))[:_MOST_CHANGES]


def _changed_helpers(ledger: Ledger, split: Split) -> set[str]:
    """A helper is named if it changed under several callers, and otherwise its caller is."""
    gains: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for entry, gained in zip(ledger.entries, split.gained.tolist(), strict=True):
        if entry.helper:
            gains[entry.helper][entry.function] += gained
    found = set()
    for helper, by_caller in gains.items():
        first, second, *_ = [*sorted(by_caller.values(), key=abs, reverse=True), 0.0]
        if first * second > _ALSO * first**2:
            found.add(helper)
    return found


def _change(ledger: Ledger, split: Split, entries: Mask, *, is_helper: bool) -> FunctionChange:
    gained = float(split.gained[entries].sum())
    number = int(np.where(entries, split.gained * np.sign(gained), -np.inf).argmax())
    entry = ledger.entries[number]
    stack = _telling_stack(ledger, number, np.sign(gained))
    where, call = stack.where if entry.function else [], stack.library_call
    if where and entry.helper and not is_helper:
        where, call = where[1:], where[0].function
    place = where[0] if where else Place()
    before, after = (
        float(side.seconds[entries].sum()) * any(side.stacks[n] for n in np.flatnonzero(entries))
        for side in (ledger.old, ledger.new)
    )
    return FunctionChange(
        place.function, place.file, place.line, gained, before, after, call, where, entry.phase
    )


def _telling_stack(ledger: Ledger, number: int, sign: float) -> StackTime:
    """The heaviest line of the library call that changed most. Lines move, and calls do not."""
    before, after = (_by_call(side, number) for side in (ledger.old, ledger.new))
    calls = [*after, *before]
    call = max(calls, key=lambda each: sign * (after[each] - before[each]), default="")
    for side in (ledger.new, ledger.old):
        if stacks := [each for each in side.stacks[number] if each.library_call == call]:
            return max(stacks, key=lambda each: each.seconds_per_step)
    return StackTime()


def _by_call(side: Side, number: int) -> defaultdict[str, float]:
    calls: defaultdict[str, float] = defaultdict(float)
    total = sum(each.seconds_per_step for each in side.stacks[number]) or 1.0
    for each in side.stacks[number]:
        calls[each.library_call] += side.seconds[number] * each.seconds_per_step / total
    return calls
