"""A whole run: wait for the server, then hold one load or search for the highest."""

import asyncio
import gc
import math
from dataclasses import dataclass, replace
from http import HTTPStatus
from time import perf_counter

from trimtab_cli.load.llm.client import open_client
from trimtab_cli.load.llm.endpoint import Endpoint
from trimtab_cli.load.llm.loops import ClosedLoop, OpenLoop, Setup
from trimtab_cli.load.llm.prompts import Prompts, RandomPrompts
from trimtab_cli.load.llm.reply import Reply
from trimtab_cli.load.llm.report import Report
from trimtab_cli.load.llm.search import LoadSearch
from trimtab_cli.load.llm.stage import Limits, Stage
from trimtab_cli.load.llm.warm_up import WarmUp, probe
from trimtab_cli.load.sender import CANNOT_CONNECT, allowed_connections
from trimtab_cli.output import note
from trimtab_core.errors import InvalidInputError, UnavailableError
from trimtab_core.units import format_seconds

_HOLD_SECONDS = 30.0
_STAGE_SECONDS = 10.0
_STAGES_IN_A_SEARCH = 12
_FEWEST_ARRIVALS = 10
# How far below one request at a time a search for a rate goes.
_LOWEST_RATE_SHARE = 1 / 4
_TOLERATED_LENGTH_ERROR = 0.1
# A server that fails every short request for this long after a load is broken, and not just busy.
_RECOVERY_SECONDS = 60.0
_RETRY_SECONDS = 0.25


@dataclass(frozen=True)
class Plan:
    limits: Limits
    is_open_loop: bool
    # The streams or the rate to hold, or None to search up to `highest`.
    load: float | None
    highest: float
    # How long to hold or to search, if the user has said.
    seconds: float | None
    timeout: float
    wait: float
    connections: int
    stop_early: bool = False


async def run_load(endpoint: Endpoint, prompts: Prompts, plan: Plan) -> Report:
    """Raises `UnavailableError` if the server never answers well, or dies on the way."""
    wanted = plan.connections if plan.is_open_loop else round(plan.load or plan.highest)
    connections = allowed_connections(wanted)
    if not plan.is_open_loop:
        if plan.load and connections < wanted:
            raise InvalidInputError(
                f"--concurrency: only {connections:,} connections can be open; raise `ulimit -Hn`"
            )
        plan = replace(plan, highest=min(plan.highest, connections))
    async with open_client(endpoint, plan.timeout) as client:
        await WarmUp(client, plan.wait).run(prompts)
        # A full collection over the imported modules would show as a pause in every stream.
        gc.freeze()
        setup = Setup(client, prompts, plan.limits, connections)
        report = await (
            _search(setup, plan) if plan.load is None else _hold(setup, plan, plan.load)
        )
    stage = report.stage
    stage.details = {kind: endpoint.masked(text) for kind, text in stage.details.items()}
    if stage.errors and not stage.succeeded.requests:
        raise UnavailableError(
            f"{endpoint.target}: no request succeeded: {stage.describe_errors()}"
        )
    return replace(report, model=endpoint.model, caveats=_caveats(stage, prompts))


async def _hold(setup: Setup, plan: Plan, load: float) -> Report:
    loop = OpenLoop if plan.is_open_loop else ClosedLoop
    stage = await loop(setup, load, plan.seconds or _HOLD_SECONDS, plan.stop_early).run()
    if stage.errors:
        await _settle(setup)
    summary = _describe(stage, plan.limits) + (
        ", so it ended early." if stage.stopped_early else "."
    )
    return Report(plan.limits, stage, [stage], summary, stage.client_bottleneck)


async def _search(setup: Setup, plan: Plan) -> Report:
    limits, end = plan.limits, perf_counter() + (plan.seconds or math.inf)
    length = plan.seconds / _STAGES_IN_A_SEARCH if plan.seconds else _STAGE_SECONDS
    if plan.is_open_loop:
        alone = await ClosedLoop(setup, 1, length, stop_early=False).run()
        if limits.breach(alone):
            await _settle(setup)
            return _nothing_passed(alone, [alone], limits)
        start = min(alone.per_second(alone.done.requests), plan.highest)
        search = LoadSearch(start, start * _LOWEST_RATE_SHARE, plan.highest, is_whole=False)
    else:
        counts_queue = bool(limits.seconds.keys() & {"ttft", "e2e"})
        search = LoadSearch(1, 1, plan.highest, is_whole=True, stops_when_full=not counts_queue)
    stages: list[Stage] = []
    while (load := search.next_load()) is not None and (not stages or perf_counter() < end):
        # The lowest load runs to its end, as its figures are the result if no load passes.
        stop_early = load > search.lowest
        if plan.is_open_loop:
            seconds = max(length, _FEWEST_ARRIVALS / load)
            stage = await OpenLoop(setup, load, seconds, stop_early).run()
        else:
            stage = await ClosedLoop(setup, load, length, stop_early).run()
        note(_describe(stage, limits))
        stages.append(stage)
        search.record(load, passed=not limits.breach(stage), throughput=stage.tokens_per_second)
        await _settle(setup)
    return _conclude(search, stages, plan)


def _conclude(search: LoadSearch, stages: list[Stage], plan: Plan) -> Report:
    limits, latest = plan.limits, {stage.load: stage for stage in stages}
    above = latest.get(search.ceiling)
    if not search.best:
        return _nothing_passed(latest[search.ceiling], stages, limits)
    stage = latest[search.best]
    summary = _describe(stage, limits)
    if search.is_full:
        summary += "; more streams add no throughput."
    elif stage.load >= plan.highest:
        option = "--max-rate" if plan.is_open_loop else "--max-concurrency"
        summary += f", which is {option}; the server may take more."
    elif above:
        summary += f"; at {above}, {limits.breach(above)}."
    else:
        summary += "; time ran out before any load failed, so raise --duration."
    bottleneck = stage.client_bottleneck or (above or stages[-1]).client_bottleneck
    return Report(limits, stage, stages, summary, bottleneck)


def _nothing_passed(lowest: Stage, stages: list[Stage], limits: Limits) -> Report:
    summary = f"No load keeps to the limits: at {lowest}, {limits.breach(lowest)}."
    return Report(limits, lowest, stages, summary, lowest.client_bottleneck, has_throughput=False)


async def _settle(setup: Setup) -> None:
    """Wait behind whatever the server still has queued, and make sure that it lives."""
    endpoint, began = setup.client.endpoint, perf_counter()
    while True:
        await setup.client.send(endpoint.body(probe()), reply := Reply(perf_counter()))
        if not reply.error or reply.status == HTTPStatus.TOO_MANY_REQUESTS:
            return
        # What was measured on the way to a crash or a hang must not win a search for settings.
        if reply.error.startswith(CANNOT_CONNECT):
            raise UnavailableError(
                f"{endpoint.target}: the server went away under load: {reply.error}"
            )
        if (waited := perf_counter() - began) >= _RECOVERY_SECONDS:
            raise UnavailableError(
                f"{endpoint.target}: the server answered no request for {format_seconds(waited)} "
                f"after the load: {endpoint.failure(reply)}; see its log"
            )
        await asyncio.sleep(_RETRY_SECONDS)


def _describe(stage: Stage, limits: Limits) -> str:
    text = f"{stage.tokens_per_second:,.1f} output tokens a second at {stage}"
    if stage.stopped_early:
        text = f"roughly {text}"
    if breach := limits.breach(stage):
        return f"{text}: {breach}"
    return f"{text}, within the limits" if limits.seconds else text


def _caveats(stage: Stage, prompts: Prompts) -> list[str]:
    work, caveats = stage.succeeded, []
    if stage.without_usage:
        caveats.append(
            "The server reported no usage, so each chunk counts as one token, "
            "and the prompts' lengths are unchecked."
        )
    if not isinstance(prompts, RandomPrompts) or stage.without_usage or not work.requests:
        return caveats
    if work.output_tokens < (1 - _TOLERATED_LENGTH_ERROR) * stage.asked_tokens:
        caveats.append(
            f"Replies had {work.output_tokens / work.requests:,.0f} tokens, not "
            f"{prompts.output_tokens:,}: the server has no ignore_eos, or its context is full."
        )
    mean = work.prompt_tokens / work.requests
    if abs(mean / prompts.prompt_tokens - 1) > _TOLERATED_LENGTH_ERROR + prompts.spread:
        caveats.append(
            f"Prompts had {mean:,.0f} tokens by the server's count, not {prompts.prompt_tokens:,}; "
            f"its template takes {max(prompts.template_tokens, 0):,.0f}."
        )
    return caveats
