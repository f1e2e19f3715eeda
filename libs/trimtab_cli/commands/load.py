"""`trimtab load`. Its parts are in `trimtab_cli.load`, and docs/load.md describes it."""

import math
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from trimtab_cli.load.report import Report, describe_errors
from trimtab_cli.load.step import Limit
from trimtab_cli.output import JsonOption, complain, note, print_json, say
from trimtab_core.errors import InvalidInputError
from trimtab_core.units import parse_seconds

app = typer.Typer()

_SEARCH_LIMIT_SECONDS = 0.1
_HIGHEST_RATE = 1_000_000


def _option(name: str, metavar: str, text: str, *short: str) -> Any:
    variable = f"TRIMTAB_LOAD_{name.upper().replace('-', '_')}"
    return typer.Option(
        f"--{name}", *short, metavar=metavar, help=text, envvar=variable, show_envvar=False
    )


@app.command(epilog="Example: trimtab load http://127.0.0.1:8500/predict --limit 200ms -d hello")
def load(
    url: Annotated[
        str,
        typer.Argument(
            help="Where to send requests. In a trial: nothing, or only a path.",
            metavar="URL",
            envvar="TRIMTAB_LOAD_URL",
            show_envvar=False,
        ),
    ] = "",
    limit: Annotated[
        str,
        _option("limit", "TIME", "The latency limit, such as 50ms. A search defaults to 100ms."),
    ] = "",
    percentile: Annotated[float, _option("percentile", "N", "What the limit applies to.")] = 99,
    max_error_rate: Annotated[
        float, _option("max-error-rate", "SHARE", "The share of requests that may fail.")
    ] = 0.01,
    rate: Annotated[
        float | None, _option("rate", "N", "Hold this many requests a second, and do not search.")
    ] = None,
    max_rate: Annotated[
        float, _option("max-rate", "N", "The highest rate that a search may try.")
    ] = _HIGHEST_RATE,
    duration: Annotated[
        str, _option("duration", "TIME", "How long to search, or to hold.")
    ] = "15s",
    method: Annotated[
        str, _option("method", "METHOD", "Default: POST with a body, else GET.", "-X")
    ] = "",
    header: Annotated[
        list[str] | None, typer.Option("--header", "-H", help="'Name: value'; may be repeated.")
    ] = None,
    body: Annotated[str | None, _option("body", "TEXT", "The body of every request.", "-d")] = None,
    body_file: Annotated[Path | None, _option("body-file", "FILE", "A file with the body.")] = None,
    timeout: Annotated[
        str,
        _option("timeout", "TIME", "When a request has failed. Default: 5s, or twice the limit."),
    ] = "",
    wait: Annotated[
        str, _option("wait", "TIME", "How long the server may take to come up.")
    ] = "5s",
    connections: Annotated[int, _option("connections", "N", "The most that may be open.")] = 1000,
    as_json: JsonOption = False,
) -> None:
    """Find the highest rate that an HTTP server takes within a latency limit, or hold one rate.

    Requests leave on schedule, answered or not, and latency counts from the time each was due.
    """
    from trimtab_cli.load.target import read_target
    from trimtab_cli.load.trial import Trial

    target = read_target(
        url, os.environ, method=method, headers=header or (), body=body, body_file=body_file
    )
    trial = Trial.find(os.environ)
    _check_range("--percentile", percentile, 1, 100)
    _check_range("--max-error-rate", max_error_rate, 0, 1)
    _check_range("--max-rate", max_rate, 0.01, _HIGHEST_RATE)
    _check_range("--connections", connections, 1, 60_000)
    if rate is not None:
        _check_range("--rate", rate, 0.01, max_rate)
    latency = _latency_limit(limit)
    default_latency = _SEARCH_LIMIT_SECONDS if rate is None else math.inf

    import uvloop

    from trimtab_cli.load.run import Plan, run_load

    plan = Plan(
        Limit(latency or default_latency, percentile, max_error_rate),
        seconds=parse_seconds(duration, "--duration"),
        timeout=parse_seconds(timeout, "--timeout") if timeout else max(5, 2 * latency),
        wait=0 if wait in ("0", "0s") else parse_seconds(wait, "--wait"),
        connections=connections,
        max_rate=max_rate,
        rate=rate,
    )
    note(f"loading {target}")
    report = uvloop.run(run_load(target, plan))
    _show(report, as_json)
    if trial:
        uvloop.run(trial.save(report.metrics()))
        note(f"saved the result of trial {trial.namespace}/{trial.name}")


def _check_range(option: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise InvalidInputError(f"{option}: {value:g} must be from {low:g} to {high:,.10g}")


def _latency_limit(text: str) -> float:
    """The limit in seconds, or 0 if none is given."""
    # Elsewhere a bare number is seconds, but whoever writes `--limit 50` means milliseconds.
    if text.strip()[-1:].isdigit():
        raise InvalidInputError(f"--limit: {text!r} must be a time with its unit, like 50ms or 2s")
    return parse_seconds(text, "--limit") if text else 0


def _show(report: Report, as_json: bool) -> None:
    if as_json:
        print_json(report.to_plain())
    else:
        say(report.summary, "bold")
        if report.step.errors:
            say(f"Errors: {describe_errors(report.step)}.")
        pairs = [f"{name}={value}" for name, value in report.metrics().items()]
        latencies = [pair for pair in pairs if "_ms=" in pair]
        for line in (pairs[:1], latencies, pairs[1 + len(latencies) :]):
            say(" ".join(line))
    if report.client_bottleneck:
        complain(f"the client was the bottleneck, not the server: {report.client_bottleneck}")
