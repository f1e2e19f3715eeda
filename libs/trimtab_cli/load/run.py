"""A whole run: wait for the server, warm it up, then hold one rate or search for the highest."""

import asyncio
import math
import time
from dataclasses import dataclass

from trimtab_cli.load.report import Report, describe_errors, describe_step
from trimtab_cli.load.search import RateSearch
from trimtab_cli.load.sender import CANNOT_CONNECT, Sender, allowed_connections, open_sender
from trimtab_cli.load.step import Limit, Step
from trimtab_cli.load.target import Target
from trimtab_cli.output import note
from trimtab_core.errors import UnavailableError
from trimtab_core.units import format_seconds

_STEPS_IN_A_SEARCH = 8
_PROBES_IN_A_STEP = 5
_FEWEST_REQUESTS_IN_A_STEP = 5
_WARM_UP_REQUESTS = 10
_WARM_UP_SECONDS = 0.5
_RETRY_SECONDS = 0.1


@dataclass(frozen=True)
class Plan:
    limit: Limit
    seconds: float
    timeout: float
    wait: float
    connections: int
    max_rate: float
    # The rate to hold, or None to search for the highest.
    rate: float | None = None


async def run_load(target: Target, plan: Plan) -> Report:
    """Raises `UnavailableError` if the server never answers well, or dies on the way."""
    async with open_sender(target, allowed_connections(plan.connections)) as sender:
        idle_latency = await _warm_up(sender, target, plan)
        if plan.rate is None:
            report = await _search(sender, plan, idle_latency)
        else:
            report = await _hold(sender, plan, plan.rate)
        if not report.step.succeeded:
            raise UnavailableError(
                f"{target}: no request succeeded: {describe_errors(report.step.errors)}"
            )
        # A rate that was measured on the way to a crash must not win a search for settings.
        if any(step.errors for step in report.steps):
            error = await sender.send(min(plan.timeout, 1))
            if error.startswith(CANNOT_CONNECT):
                raise UnavailableError(f"{target}: the server went away under load: {error}")
        return report


async def _warm_up(sender: Sender, target: Target, plan: Plan) -> float:
    """Wait for a first success, and return the latency of a request that is sent alone."""
    started = time.monotonic()
    give_up = started + plan.wait
    while error := await sender.send(plan.timeout):
        if time.monotonic() >= give_up:
            raise UnavailableError(
                f"{target}: {error}; check the URL and the request, or allow the server more "
                "time with --wait and --timeout"
            )
        await asyncio.sleep(_RETRY_SECONDS)
        started = time.monotonic()
    latencies = [time.monotonic() - started]
    # A model's first request is often far slower than the rest, so it never stands alone.
    while len(latencies) < _WARM_UP_REQUESTS and sum(latencies[1:]) < _WARM_UP_SECONDS:
        started = time.monotonic()
        await sender.send(plan.timeout)
        latencies.append(time.monotonic() - started)
    return sorted(latencies)[(len(latencies) - 1) // 2]


async def _hold(sender: Sender, plan: Plan, rate: float) -> Report:
    step = await sender.step(rate, plan.seconds, plan.timeout)
    breach = plan.limit.breach(step)
    summary = f"Offered {rate:,g} requests a second for {format_seconds(step.seconds)}"
    summary += f": {breach}." if breach else ", and the server kept up."
    return Report(plan.limit, step, [step], step.qps, summary, plan.limit.client_bottleneck(step))


async def _search(sender: Sender, plan: Plan, idle_latency: float) -> Report:
    end = time.monotonic() + plan.seconds
    # A step much shorter than a request would end before any queue could form.
    length = min(max(plan.seconds / _STEPS_IN_A_SEARCH, 5 * idle_latency), plan.seconds / 2)
    lowest = min(_FEWEST_REQUESTS_IN_A_STEP / length, 0.5 / idle_latency)
    search = RateSearch(0.5 / idle_latency, lowest, plan.max_rate)
    steps: list[Step] = []
    latest: dict[float, Step] = {}
    while not steps or end - time.monotonic() >= length / 2:
        left = end - time.monotonic()
        # Probes establish nothing, so they must leave time for steps that do.
        search.probing &= left > plan.seconds / 2
        if (rate := search.next_rate()) is None:
            break
        seconds = min(length, left)
        if search.probing:
            seconds = max(length / _PROBES_IN_A_STEP, min(length, 2 * idle_latency))
        # The lowest rate runs to its end, as its figures are the result if no rate passes.
        step = await sender.step(rate, seconds, plan.timeout, plan.limit if rate > lowest else None)
        note(describe_step(step, plan.limit))
        steps.append(step)
        latest[rate] = step
        search.record(rate, passed=not plan.limit.breach(step), throughput=step.qps)
    return _conclude(search, latest, steps, plan)


def _conclude(
    search: RateSearch, latest: dict[float, Step], steps: list[Step], plan: Plan
) -> Report:
    limit = plan.limit
    goal = f"p{limit.percentile:g} within {format_seconds(limit.seconds)}"
    above = latest.get(search.ceiling)
    bottleneck = limit.client_bottleneck(above) if above else ""
    passed = [step for step in steps if not limit.breach(step) and step.rate < search.ceiling]
    if not passed:
        step = min(reversed(steps), key=lambda step: (not step.succeeded, step.rate))
        summary = f"No rate keeps {goal}: at {step.rate:,.1f} a second, {limit.breach(step)}."
        return Report(limit, step, steps, 0.0, summary, bottleneck)
    step = latest[search.best] if search.best else max(passed, key=lambda step: step.rate)
    summary = f"{step.qps:,.1f} requests a second with {goal}"
    if not search.best:
        summary += ", but only in a short probe; raise --duration."
    elif above:
        summary += f"; at {above.rate:,.1f}, {limit.breach(above)}."
    elif math.isclose(step.rate, plan.max_rate):
        summary += ", which is --max-rate; the server may take more."
    else:
        summary += "; time ran out before any rate failed, so raise --duration."
    return Report(limit, step, steps, step.qps, summary, bottleneck)
