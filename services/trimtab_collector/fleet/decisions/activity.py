"""What a run has been doing on a host, pieced together from occasional looks at its heartbeats.

A heartbeat holds only the present, so this is the one thing that the ledger cannot work out again
from the store. Its size is bounded, however long the run lasts.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trimtab_collector.jobs.heartbeat import is_busy

Stored = Mapping[str, Any]

_SHORTEST_PERIOD_SECONDS = 3600.0
_MOST_PERIODS = 48
_MOST_IDLE_SPELLS = 96
# The run's hosts share this many periods, so that a run on a thousand still fits in a document.
_PERIODS_OF_A_RUN = 4096
_MOST_GPUS = 1024


class Look(NamedTuple):
    """The latest heartbeats of a run's members on one host."""

    joined_at: float
    seen_at: float
    cores: float = 0.0
    # A GPU that two runs have open is half a GPU for each.
    gpus: float = 0.0
    # None if no GPU says how busy it is.
    gpus_busy: float | None = None
    # The GPUs that are not known to be idle.
    working: Collection[str] = ()
    # From when it was last busy until it was last measured. None unless all of it is measured.
    quiet: tuple[float, float] | None = None


class Period(NamedTuple):
    """The means over a stretch of time."""

    start: float
    end: float
    cores: float
    gpus: float
    gpus_busy: float | None

    @property
    def seconds(self) -> float:
        return self.end - self.start


@dataclass
class Activity:
    periods: list[Period] = field(default_factory=list)
    idle: list[tuple[float, float]] = field(default_factory=list)
    # Every GPU that has been seen at work, and how many looks that rests on.
    worked: set[str] = field(default_factory=set)
    looks: int = 0

    @classmethod
    def load(cls, stored: Stored) -> "Activity":
        periods = [Period(*each) for each in stored["periods"]]
        idle = [(start, end) for start, end in stored["idle"]]
        return cls(periods, idle, set(stored["worked"]), stored["looks"])

    def dump(self) -> dict[str, Any]:
        return vars(self) | {
            "periods": [*self.periods],
            "idle": [*self.idle],
            "worked": [*self.worked],
        }

    def see(self, look: Look, idle_after: float, host_count: int = 1) -> None:
        """The look stands for all the time since the one before."""
        start = self.periods[-1].end if self.periods else look.joined_at
        if look.seen_at <= start:
            return
        self.looks += 1
        if len(self.worked) < _MOST_GPUS:
            self.worked.update(look.working)
        period = Period(start, look.seen_at, look.cores, look.gpus, look.gpus_busy)
        last = self.periods[-1] if self.periods else None
        if last and last.gpus == look.gpus and last.seconds < _SHORTEST_PERIOD_SECONDS:
            self.periods[-1] = _joined(last, period)
        else:
            self.periods.append(period)
        self.note_quiet(look, idle_after)
        most = max(4, _PERIODS_OF_A_RUN // host_count)
        self._shorten(min(most, _MOST_PERIODS), min(most, _MOST_IDLE_SPELLS))

    def note_quiet(self, look: Look, idle_after: float) -> None:
        if look.quiet is None:
            return
        start, end = look.quiet
        if end - start < shortest_idle_spell(look.seen_at - look.joined_at, idle_after):
            return
        if self.idle and start <= self.idle[-1][1]:
            self.idle[-1] = self.idle[-1][0], max(end, self.idle[-1][1])
        else:
            self.idle.append((start, end))

    def _shorten(self, most_periods: int, most_spells: int) -> None:
        """Keeps every total, and gives up detail where it is least likely to be asked for."""
        periods, idle = self.periods, self.idle
        now = periods[-1].end

        def coarseness(index: int) -> float:
            first, second = periods[index : index + 2]
            return (second.end - first.start) / (now - first.start)

        while len(periods) > most_periods:
            index = min(range(len(periods) - 1), key=coarseness)
            periods[index : index + 2] = [_joined(*periods[index : index + 2])]
        while len(idle) > most_spells:
            # The earlier of two spells moves up to the later.
            index = min(range(len(idle) - 1), key=lambda i: idle[i + 1][1] - idle[i][0])
            (start, end), (next_start, next_end) = idle[index : index + 2]
            idle[index : index + 2] = [(next_start - (end - start), next_end)]


def shortest_idle_spell(run_seconds: float, idle_after: float) -> float:
    """A pause is no waste, unless it is most of a short run."""
    return min(idle_after, run_seconds / 2)


def site_of(member: Stored) -> Stored:
    return member.get("site") or {}


def host_of(member: Stored) -> str:
    return str(site_of(member).get("node") or member["host"])


def holders_among(members: Collection[Stored]) -> list[Stored]:
    """Those of a run's members on one host whose share of it counts as that run's.

    Ranks hold a host whose launcher never reached us. In a pod, the pod holds it, and under
    another `trimtab run`, that one does.
    """
    if owners := [each for each in members if each["owner"]]:
        return [each for each in owners if not site_of(each).get("under_launcher")]
    return [each for each in members if not site_of(each).get("node")]


def look_at(members: Iterable[Stored], holders: Mapping[str, int]) -> Look:
    """`members` are of one run on one host. `holders` says how many runs have each GPU open."""
    members = list(members)
    busy: dict[str, float | None] = {}
    for member in members:
        for uuid, _, share in member.get("gpus", ()):
            busy[uuid] = busy.get(uuid) if share is None else (busy.get(uuid) or 0) + share
    known = [min(1.0, share) for share in busy.values() if share is not None]
    owners = [member for member in members if member["owner"]]
    # A pod knows only its CPU, so a process in it that knows its GPUs speaks for it.
    witnesses = [each for each in members if not (known and each.get("kind"))]
    quiet = None
    if owners and all("sampled_at" in owner for owner in owners):
        quiet = (
            max(each.get("busy_at") or each["joined_at"] for each in witnesses).timestamp(),
            max(owner["sampled_at"] for owner in owners).timestamp(),
        )
    return Look(
        joined_at=min(member["joined_at"] for member in members).timestamp(),
        seen_at=max(member["seen_at"] for member in members).timestamp(),
        cores=sum(owner.get("cpu_cores", 0.0) for owner in owners),
        gpus=sum(1 / holders.get(uuid, 1) for uuid in busy),
        gpus_busy=sum(known) if known else None,
        working=[uuid for uuid, share in busy.items() if share is None or is_busy(0, [share])],
        quiet=quiet,
    )


def _joined(first: Period, second: Period) -> Period:
    weight = second.seconds / (second.end - first.start)

    def mean(earlier: float, later: float) -> float:
        return earlier + (later - earlier) * weight

    is_known = first.gpus_busy is not None or second.gpus_busy is not None
    busy = mean(first.gpus_busy or 0, second.gpus_busy or 0) if is_known else None
    cores, gpus = mean(first.cores, second.cores), mean(first.gpus, second.gpus)
    return Period(first.start, second.end, cores, gpus, busy)
