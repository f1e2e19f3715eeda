"""Decides whether profiler traces are of one job, and which rank each is."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

import numpy as np

from trimtab_analysis.files.profiler import RankTrace
from trimtab_core.errors import InvalidInputError
from trimtab_core.units import format_seconds

# Hosts whose clocks differ by more could not even log in to a network that uses Kerberos.
_CLOCK_ERROR_SECONDS = 600
# The years 2001 to 2286. A clock that reads otherwise does not count from 1970.
_UNIX_TIMES = 1e9, 1e10
# The ranks of one job do not differ by this much in every step.
_OUT_OF_STEP = 1.25


def by_rank(traces: Sequence[RankTrace]) -> dict[int, list[RankTrace]]:
    """A rank has several traces if its profiler ran in cycles. Refuses traces of different jobs."""
    ranks: dict[int, list[RankTrace]] = {}
    for position, trace in enumerate(traces):
        # A process that names no rank and exchanges nothing is a job of its own.
        unnamed = position if trace.has_collectives else 0
        ranks.setdefault(unnamed if trace.rank is None else trace.rank, []).append(trace)
    first_with: dict[int | None, RankTrace] = {}
    for own in ranks.values():
        seen: dict[int | None, RankTrace] = {}
        for trace in own:
            numbers = trace.steps.numbers.tolist() or [None]
            peer = next((first_with[n] for n in numbers if n in first_with), traces[0])
            again = next((seen[n] for n in numbers if n in seen), None)
            _refuse(trace, peer, _differences(trace, peer))
            if again is not None:
                raise InvalidInputError(
                    f"{trace.file}: has the same rank and steps as {again.file}; give the files "
                    "of one run"
                )
            if trace.processes != own[0].processes:
                _refuse(trace, own[0], iter(["they are the same rank in different processes"]))
            seen |= dict.fromkeys(numbers, trace)
        first_with = seen | first_with
    return dict(sorted(ranks.items()))


def _refuse(trace: RankTrace, other: RankTrace, differences: Iterator[str]) -> None:
    if listed := "; ".join(differences):
        raise InvalidInputError(
            f"{other.file} and {trace.file} are of different jobs: {listed}. Give the files of "
            "one job at a time"
        )


def _differences(trace: RankTrace, other: RankTrace) -> Iterator[str]:
    """What sets the two apart, if that is enough to tell. `other` is named first."""
    pair = other, trace
    proofs, signs = [], []
    if len({each.world_size or 0 for each in pair} - {0}) > 1:
        proofs.append(f"their world sizes are {other.world_size} and {trace.world_size}")
    for lone, member in pair, pair[::-1]:
        if lone.rank is None and not lone.has_collectives and member.world_size is not None:
            proofs.append(f"only {member.file.name} is a rank of a distributed job")
    if other.model and trace.model and other.model != trace.model:
        signs.append(f"they ran on {other.model} and on {trace.model}")
    common = sorted(trace.step_seconds.keys() & other.step_seconds.keys())
    paces = np.array([[*map(each.step_seconds.get, common)] for each in pair], np.float64)
    fast, slow = sorted(paces, key=np.sum)
    if common and (slow > _OUT_OF_STEP * fast).all():
        # Ranks that exchange data never drift a whole step apart. The first step is left out,
        # since there one may have waited for the other's profiler to start.
        drifts = (slow - fast)[1:].sum() > slow.max()
        is_sure = drifts and all(each.has_collectives for each in pair)
        times = " and ".join(map(format_seconds, np.median(paces, axis=1)))
        (proofs if is_sure else signs).append(f"the same steps take {times}")
    starts, ends = zip(other.period, trace.period, strict=True)
    is_dated = all(_UNIX_TIMES[0] < start < _UNIX_TIMES[1] for start in starts)
    # Other steps of one job are traced at other times, and any two ranks only roughly together.
    if is_dated and (common or not trace.steps) and (apart := max(starts) - min(ends)) > 0:
        shares_a_clock = bool(common and trace.host) and trace.host == other.host
        is_sure = apart > _CLOCK_ERROR_SECONDS or (shares_a_clock and trace.has_collectives)
        times = " and ".join(f"{datetime.fromtimestamp(s, UTC):%Y-%m-%d %H:%M:%S}" for s in starts)
        when = f"they were taken at {times} UTC, with {format_seconds(apart)} between them"
        (proofs if is_sure else signs).append(when)
    # A job may mix GPUs, or have a host whose clock is a little off. Both together are unlikely.
    if proofs or len(signs) > 1:
        yield from (*proofs, *signs)
