"""The sentences of a diff, which `trimtab diff` and a diagnosis against earlier runs share."""

import itertools
import operator
from pathlib import PurePath

from trimtab_core.states import Fact
from trimtab_core.units import format_seconds
from trimtab_present.wording import change
from trimtab_protos.trimtab.collector.v1 import Diff, FunctionChange, SetupDifference

# Less than this share is not worth a sentence.
_NOTABLE = 0.04
# The machine accounts for a shared slowdown that is within this factor of the gauge's.
_BY_THE_MACHINE = 1.12
_CHANGES_IN_BRIEF = 2
_DIFFERENCES_IN_BRIEF = 5
_COMMIT_CHARACTERS = 10


def headline(diff: Diff) -> str:
    if diff.slowdown is None:
        return "The runs' speeds cannot be compared."
    low, high = diff.interval
    return (
        f"The new run takes {diff.slowdown:.2f} times as long for the same work "
        f"(95% interval: {low:.2f} to {high:.2f})."
    )


def shared(diff: Diff) -> list[str]:
    """What all functions share, and whether the machine accounts for it."""
    common, rest, machine = diff.shared_slowdown, diff.rest_slowdown, diff.machine_slowdown
    if common is None or rest is None or abs(common - 1) < _NOTABLE:
        return []
    sentences = [
        f"A change of {change(common - 1)} is shared by all functions, and the rest is "
        f"{change(rest - 1)}."
    ]
    if machine is None:
        return [*sentences, "The machine's own speed was not gauged alike in both runs."]
    gauged = f"On the machine itself, the time for fixed work changed by {machine - 1:+.0%}"
    if common > _BY_THE_MACHINE * max(1.0, machine):
        return [
            *sentences,
            f"{gauged}, which does not account for it. Look for what slows everything, such as "
            "fewer threads, a debug mode, a larger model or another version of a library.",
        ]
    return [*sentences, f"{gauged}."]


def place(each: FunctionChange) -> str:
    if not each.function:
        return f"library code in {each.phase}" if each.phase else "library code between steps"
    name = "the script" if each.function == "<module>" else each.function
    return f"{name} ({PurePath(each.file).name}:{each.line})"


def gain(each: FunctionChange) -> str:
    return (
        f"{'+' if each.seconds_per_step > 0 else '-'}{format_seconds(abs(each.seconds_per_step))}"
    )


def difference(each: SetupDifference) -> str:
    old, new = (_value(each.name, value) for value in (each.old, each.new))
    if each.name == Fact.ARGUMENTS:
        old, new = _without_common_ends(old.split(" "), new.split(" "))
    return f"{each.name}: {old} -> {new}"


def in_brief(diff: Diff) -> list[str]:
    """For the diagnosis of a run that is slower than earlier ones."""
    if diff.slowdown is None or diff.old is None:
        return []
    sentences = [
        f"The same work takes {diff.slowdown:.2f} times as long as in run {diff.old.run_id}.",
        *shared(diff),
    ]
    for each in [each for each in diff.changes if each.seconds_per_step > 0][:_CHANGES_IN_BRIEF]:
        calling = f", calling {each.library_call}," if each.library_call else ""
        more = format_seconds(each.seconds_per_step)
        sentences.append(f"Against that run, {place(each)}{calling} takes {more} more a step.")
    if names := [each.name for each in diff.differences]:
        others = ", and more" * (len(names) > _DIFFERENCES_IN_BRIEF)
        listed = ", ".join(names[:_DIFFERENCES_IN_BRIEF])
        sentences.append(f"These differ, as `trimtab diff` shows: {listed}{others}.")
    return sentences


def _value(name: str, value: str) -> str:
    if name == Fact.COMMIT:
        commit, space, state = value.partition(" ")
        return f"{commit[:_COMMIT_CHARACTERS]}{space}{state}"
    return value or "none"


def _without_common_ends(old: list[str], new: list[str]) -> tuple[str, str]:
    """Keeps the word before the first that differs, which is often its flag."""
    start = _alike(old, new)
    end = _alike(old[start:][::-1], new[start:][::-1])
    start = max(0, start - 1)
    before, after = (
        " ".join(["..."] * bool(start) + words[start : len(words) - end] + ["..."] * bool(end))
        for words in (old, new)
    )
    return before, after


def _alike(old: list[str], new: list[str]) -> int:
    """How many words the two begin with in common."""
    return sum(itertools.takewhile(bool, map(operator.eq, old, new)))
