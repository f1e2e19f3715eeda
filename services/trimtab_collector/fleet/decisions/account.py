"""A run's account: its members and attempts in, its hours by host, time and cause out."""

import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trimtab_collector.fleet.decisions.activity import (
    Activity,
    Stored,
    holders_among,
    host_of,
    look_at,
    site_of,
)
from trimtab_collector.fleet.decisions.attempts import Attempt, Outcome
from trimtab_collector.fleet.decisions.hours import Cause, Holder, Spell, Stay, entries_of
from trimtab_core.units import format_seconds

# An `Entry` as it is stored, after the index of its host. The two describe the same bytes.
_PACKED = struct.Struct("<IB2d4f")
AMOUNTS = ("gpus", "used_gpus", "cores", "used_cores")
ENTRY = np.dtype(
    [("host", "<u4"), ("cause", "u1"), ("start", "<f8"), ("end", "<f8")]
    + [(name, "<f4") for name in AMOUNTS]
)

_STRETCHES_OF_A_RUN = 20_000
_STRETCHES_OF_A_HOST = (4, 400)
_LONGEST_UNRECORDED_SECONDS = 366 * 86400.0
# More than any machine has, and little enough that sums of them stay finite.
_MOST_OF_A_RESOURCE = 1e6


class Account(NamedTuple):
    key: str
    job: str
    hosts: Sequence[str]
    has_gpus: bool
    # An array of `ENTRY`.
    entries: bytes
    outcomes: Sequence[Outcome]
    end: float

    @property
    def namespace(self) -> str:
        return self.job.partition("/")[0]


def started_at(run: Stored, members: Sequence[Stored]) -> float:
    return min(_start_of(member, run) for member in members)


def stays_of(
    run: Stored, attempts: Sequence[Attempt], seen: Mapping[str, Activity], idle_after: float
) -> dict[str, Stay]:
    """By host. `seen` is left as it is."""
    on_host: defaultdict[str, list[Stored]] = defaultdict(list)
    lost_from: dict[str, float] = {}
    for attempt in attempts:
        for pod in attempt.replaced_pods():
            lost_from[pod["_id"]] = attempt.saved_at(pod["seen_at"].timestamp())
        for member in attempt.members:
            if member.get("kind") != "controller":
                on_host[host_of(member)].append(member)
    stays = {}
    for host, members in on_host.items():
        if not (holding := holders_among(members)):
            continue
        last = look_at(members, {})
        activity = Activity.load(seen[host].dump()) if host in seen else Activity()
        activity.note_quiet(last, idle_after)
        stays[host] = Stay(
            [_holder(each, run, lost_from.get(each["_id"])) for each in holding],
            activity,
            has_steps=any((each.get("counters") or {}).get("steps") for each in members),
            unseen_gpus=last.gpus or _gpus_by_their_memory(members),
            shows_gpus=all(map(_shows_gpus, holding)),
        )
    return stays


def pack(
    stays: Mapping[str, Stay], spells: Sequence[Spell], idle_after: float
) -> tuple[bytes, bool, dict[str, tuple[str, str]]]:
    """The entries, whether any holds a GPU, and a summary and advice for each cause of waste."""
    fewest, most = _STRETCHES_OF_A_HOST
    stretches = min(most, max(fewest, _STRETCHES_OF_A_RUN // max(1, len(stays))))
    packed: list[bytes] = []
    gpus: defaultdict[Cause, float] = defaultdict(float)
    for index, stay in enumerate(stays.values()):
        for entry in entries_of(stay, spells, idle_after, stretches):
            packed.append(_PACKED.pack(index, *entry))
            gpus[entry.cause] += entry.gpus
    words = {
        spell.cause.label: (spell.summary, spell.advice)
        for spell in sorted(spells, key=lambda each: (each.end - each.start) * each.share)
    }
    if Cause.IDLE in gpus:
        words[Cause.IDLE.label] = _idle_in_words(stays, has_gpus=bool(gpus[Cause.IDLE]))
    if Cause.TOO_LARGE in gpus:
        words[Cause.TOO_LARGE.label] = _size_in_words(stays, has_gpus=bool(gpus[Cause.TOO_LARGE]))
    if Cause.FAILED in gpus:
        advice = "`kubectl describe` says why they failed."
        words.setdefault(Cause.FAILED.label, ("Pods failed, and others did their work.", advice))
    return b"".join(packed), any(gpus.values()), words


def _start_of(member: Stored, run: Stored) -> float:
    """A process starts before it joins, and long before if the collector was away."""
    joined: float = member["joined_at"].timestamp()
    if member.get("kind"):
        return joined
    if seconds := (member.get("usage") or {}).get("seconds"):
        seen: float = member["seen_at"].timestamp()
        return max(min(joined, seen - seconds), joined - _LONGEST_UNRECORDED_SECONDS)
    is_first = member["owner"] and member["attempt"] == run["attempt"]
    return min(joined, run["started_at"].timestamp()) if is_first else joined


def _holder(member: Stored, run: Stored, lost_from: float | None) -> Holder:
    asked, usage = member.get("requested") or {}, member.get("usage") or {}
    start, end = _start_of(member, run), member["seen_at"].timestamp()
    cpu_seconds = usage.get("cpu_seconds", 0.0) if usage.get("seconds") else None
    return Holder(
        start,
        max(start, end),
        min(asked.get("cpu_cores", 0.0), _MOST_OF_A_RESOURCE),
        min(asked.get("gpus", 0.0), _MOST_OF_A_RESOURCE),
        cpu_seconds,
        usage.get("cpu_p95_cores") or (cpu_seconds / usage["seconds"] if cpu_seconds else 0.0),
        usage.get("cpu_peak_cores") or _MOST_OF_A_RESOURCE,
        lost_from,
    )


def _gpus_by_their_memory(members: Sequence[Stored]) -> int:
    """For a run that nobody saw with its GPUs open: one for each rank, if it used their memory."""
    if not any((each.get("usage") or {}).get("gpu_memory_peak_bytes") for each in members):
        return 0
    ranks = len({each["rank"] for each in members} - {None}) or 1
    return min(ranks, max(map(_gpus_of_the_machine, members)) or ranks)


def _gpus_of_the_machine(member: Stored) -> int:
    return int((site_of(member).get("capacity") or {}).get("gpus", 0))


def _shows_gpus(member: Stored) -> bool:
    """In a container, NVML may list processes under ids that are not the job's own."""
    site = site_of(member)
    is_contained = member.get("kind") or site.get("container_runtime_ids") or site.get("pod_uid")
    return bool(_gpus_of_the_machine(member)) and not is_contained


def _idle_in_words(stays: Mapping[str, Stay], *, has_gpus: bool) -> tuple[str, str]:
    spells = [end - start for stay in stays.values() for start, end in stay.activity.idle]
    at_a_time = f", for up to {format_seconds(round(max(spells)))} at a time" if spells else ""
    return (
        f"It made no step and left its {'GPUs' if has_gpus else 'cores'} unused{at_a_time}.",
        "End it when its work is done, and do its waiting before it is scheduled.",
    )


def _size_in_words(stays: Mapping[str, Stay], *, has_gpus: bool) -> tuple[str, str]:
    if has_gpus:
        counts = [(_most_gpus(stay), len(stay.activity.worked)) for stay in stays.values()]
        held, worked = max(counts, key=lambda each: each[0] - each[1])
        return (
            f"It held {held:.3g} GPUs on a host, and worked on {worked}.",
            "Ask for only the GPUs that it works on, or start a rank for each.",
        )
    holders = (each for stay in stays.values() for each in stay.holders)
    worst = max(holders, key=lambda each: each.cores - each.needed_cores)
    return (
        f"It asked for {worst.cores:g} cores, and stayed within {worst.p95_cores:.2g} for 95% of "
        "the time.",
        "Ask for what `trimtab advise` says.",
    )


def _most_gpus(stay: Stay) -> float:
    return max([each.gpus for each in stay.holders] + [p.gpus for p in stay.activity.periods])
