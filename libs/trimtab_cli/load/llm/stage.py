"""A stage is a time at one level of load: what it measured, and whether that is good enough."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from trimtab_cli.load.histogram import Histogram, rank
from trimtab_cli.load.llm.reply import Reply
from trimtab_core.units import format_seconds

LATENCIES = {
    "ttft": "time to first token",
    "itl": "time between tokens",
    "e2e": "end-to-end latency",
}
_BUSY_CPU = 0.9
# The client may be late by this long, or by this share of the time to first token.
_TOLERATED_LAG_SECONDS, _TOLERATED_LAG_SHARE = 0.01, 0.1
_SHARE_TO_KEEP_UP = 0.95


@dataclass
class Work:
    """What the server got done. A request counts by its part that lay in the measured time."""

    requests: float = 0.0
    prompt_tokens: float = 0.0
    output_tokens: float = 0.0

    def add(self, reply: Reply, share: float) -> None:
        self.requests += share
        self.prompt_tokens += share * reply.prompt_tokens
        self.output_tokens += share * reply.tokens


@dataclass
class Stage:
    # A number of streams, or for an open loop the requests a second.
    load: float
    is_open_loop: bool = False
    # The time that `done` and `good` were measured over.
    seconds: float = 0.0
    done: Work = field(default_factory=Work)
    # The part of `done` that kept to every limit.
    good: Work = field(default_factory=Work)
    latencies: dict[str, Histogram] = field(
        default_factory=lambda: {name: Histogram() for name in LATENCIES}
    )
    longest_pause: float = 0.0
    # These count every request that ended, the ramp's too.
    succeeded: Work = field(default_factory=Work)
    errors: Counter[str] = field(default_factory=Counter)
    # The server's words for the first error of each kind.
    details: dict[str, str] = field(default_factory=dict)
    asked_tokens: int = 0
    cached_tokens: int | None = None
    without_usage: int = 0
    stopped_early: bool = False
    # The share of one core that the client used, and how late its event loop ran.
    cpu: float = 0.0
    lag: Histogram = field(default_factory=Histogram)
    lacked_connections: bool = False

    def count(self, reply: Reply, asked_tokens: int) -> None:
        if reply.error:
            self.errors[reply.error] += 1
            self.details.setdefault(reply.error, reply.detail)
            return
        self.succeeded.add(reply, 1)
        self.asked_tokens += asked_tokens
        self.without_usage += not reply.completion_tokens
        if reply.cached_tokens is not None:
            self.cached_tokens = (self.cached_tokens or 0) + reply.cached_tokens

    def describe_errors(self) -> str:
        """Each kind of error, with its count and the server's words for it."""
        return ", ".join(
            f"{count:,} x {kind}" + (f" ({text})" if (text := self.details.get(kind)) else "")
            for kind, count in self.errors.most_common()
        )

    def per_second(self, amount: float) -> float:
        return amount / self.seconds if self.seconds else 0.0

    @property
    def tokens_per_second(self) -> float:
        return self.per_second(self.done.output_tokens)

    @property
    def requests(self) -> int:
        return round(self.succeeded.requests) + self.errors.total()

    @property
    def error_rate(self) -> float:
        return self.errors.total() / max(self.requests, 1)

    @property
    def fell_behind(self) -> bool:
        """Whether requests arrived faster than they were served, so that the rate cannot last."""
        offered = self.load * self.seconds * (1 - self.error_rate)
        is_measured = self.is_open_loop and not self.stopped_early
        return is_measured and self.done.requests < _SHARE_TO_KEEP_UP * offered - 1

    @property
    def client_bottleneck(self) -> str:
        """How the client itself held the stage back; empty if it did not."""
        if self.cpu >= _BUSY_CPU:
            return f"it used {self.cpu:.0%} of a core; share the load among several clients"
        lag, ttft = self.lag.percentile(90), self.latencies["ttft"].percentile(50)
        if lag > max(_TOLERATED_LAG_SECONDS, _TOLERATED_LAG_SHARE * ttft):
            return f"it read tokens {lag * 1000:.0f} ms late; give it a core of its own"
        if self.lacked_connections:
            return "all its connections were in use; raise --connections"
        return ""

    def __str__(self) -> str:
        if self.is_open_loop:
            return f"{round(self.load, 2):,g} request{'' if self.load == 1 else 's'} a second"
        return f"{self.load:,.0f} stream{'' if self.load == 1 else 's'}"


@dataclass(frozen=True)
class Limits:
    """What a stage must keep to."""

    # By the names in `LATENCIES`.
    seconds: Mapping[str, float] = field(default_factory=dict)
    percentile: float = 99
    error_rate: float = 0.01

    def exceeded(self, latencies: Mapping[str, float]) -> list[str]:
        return [name for name, most in self.seconds.items() if latencies.get(name, 0) > most]

    def is_out_of_reach(self, slow: Counter[str], timed: int, errors: int, requests: int) -> bool:
        """Whether a stage must fail, given the most requests that it can come to time and send."""
        allowed = timed - rank(self.percentile, timed)
        return max(slow.values(), default=0) > allowed or errors > self.error_rate * requests

    def breach(self, stage: Stage) -> str:
        """Why the stage fails; empty if it passes."""
        if stage.error_rate > self.error_rate:
            return f"{stage.error_rate:.1%} of the requests failed"
        reached = {name: each.percentile(self.percentile) for name, each in stage.latencies.items()}
        for name in self.exceeded(reached):
            return (
                f"p{self.percentile:g} {LATENCIES[name]} is "
                f"{'at least ' if stage.stopped_early else ''}{format_seconds(reached[name])}, "
                f"over the limit of {format_seconds(self.seconds[name])}"
            )
        if stage.stopped_early or not stage.done.requests:
            return "too many requests failed"
        return "the server fell behind" if stage.fell_behind else ""
