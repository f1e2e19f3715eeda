"""A step is a time of load at one rate: what it measured, and whether that is good enough."""

import math
from collections import Counter
from dataclasses import dataclass, field

from trimtab_cli.load.histogram import Histogram, rank

# Seconds of latency gained per second of load, which is also the share by which the rate exceeds
# the server's capacity.
_GROWING_QUEUE = 0.03
_BUSY_CPU = 0.9
_TIMER_NOISE_SECONDS = 0.005


@dataclass
class Step:
    """Times are seconds from the step's start. Request `n` is due at `n / rate`."""

    rate: float
    planned: int
    sent: int = 0
    succeeded: int = 0
    # Requests that fell due, but that the client never got to.
    unsent: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    # From the due time, for successes and for requests that timed out.
    latency: Histogram = field(default_factory=Histogram)
    # The same requests, from the time of sending.
    service_time: Histogram = field(default_factory=Histogram)
    send_delay: Histogram = field(default_factory=Histogram)
    first_third: Histogram = field(default_factory=Histogram)
    last_third: Histogram = field(default_factory=Histogram)
    last_success: float = 0.0
    # The share of one core that the client used.
    cpu: float = 0.0
    ran_out_of_connections: bool = False

    def record(
        self, number: int, sent: float, ended: float, error: str = "", *, timed_out: bool = False
    ) -> None:
        due = number / self.rate
        self.send_delay.add(sent - due)
        if error:
            self.errors[error] += 1
            # A quick refusal would flatter the percentiles, and so would leaving out a timeout.
            if not timed_out:
                return
        else:
            self.succeeded += 1
            self.last_success = max(self.last_success, ended)
        self.latency.add(ended - due)
        self.service_time.add(ended - sent)
        if 3 * number < self.planned:
            self.first_third.add(ended - due)
        elif 3 * number >= 2 * self.planned:
            self.last_third.add(ended - due)

    @property
    def seconds(self) -> float:
        """Less than planned if the step was cut short."""
        return (self.sent + self.unsent) / self.rate

    @property
    def error_rate(self) -> float:
        return self.errors.total() / max(self.sent, 1)

    @property
    def qps(self) -> float:
        """Successes per second, counting the time that the server took to work off a backlog."""
        span = max(self.seconds, self.last_success - self.latency.percentile(0))
        return self.succeeded / span if self.succeeded else 0.0

    @property
    def queue_grew(self) -> bool:
        """Whether even the quick requests slowed down steadily, so that the rate cannot last."""
        if min(self.first_third.count, self.last_third.count) < 4:
            return False
        quick = self.last_third.percentile(10)
        # Where latency varies widely, the quickest of a few requests differ by chance.
        if quick <= self.first_third.percentile(75):
            return False
        return quick - self.first_third.percentile(10) > _GROWING_QUEUE * self.seconds * 2 / 3


@dataclass(frozen=True)
class Limit:
    """What a step must keep to."""

    seconds: float = math.inf
    percentile: float = 99
    error_rate: float = 0.01

    def is_out_of_reach(self, step: Step, slow: int) -> bool:
        """Whether a step under way, with `slow` requests over the limit, is certain to fail."""
        return (
            slow > step.planned - rank(self.percentile, step.planned)
            or step.errors.total() > self.error_rate * step.planned
        )

    def breach(self, step: Step) -> str:
        """Why the step fails; empty if it passes."""
        if not step.succeeded or step.error_rate > self.error_rate:
            return f"{step.error_rate:.1%} of the requests failed"
        if step.latency.percentile(self.percentile) > self.seconds:
            return f"p{self.percentile:g} is over the limit"
        if step.sent < step.planned:
            return "not every request could be sent in time"
        if step.queue_grew:
            return "latency kept growing"
        return ""

    def client_bottleneck(self, step: Step) -> str:
        """How the client itself held the step back; empty if it did not."""
        if step.cpu >= _BUSY_CPU:
            return f"it used {step.cpu:.0%} of a core; share the load among several clients"
        delay = step.send_delay.percentile(self.percentile)
        yardstick = min(self.seconds, step.latency.percentile(self.percentile))
        if delay <= max(_TIMER_NOISE_SECONDS, yardstick / 2):
            return ""
        if not step.ran_out_of_connections:
            return f"it sent requests {delay * 1000:.0f} ms late; give it a core of its own"
        # A server that falls behind also uses up the connections, but its own times then grow.
        slowest = step.service_time.percentile(self.percentile)
        swamped = step.service_time.percentile(50) > 4 * step.first_third.percentile(0)
        if slowest > self.seconds or swamped or step.error_rate > self.error_rate:
            return ""
        return "all its connections were in use; raise --connections"
