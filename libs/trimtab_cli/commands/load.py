"""`trimtab load`. Its parts are in `trimtab_cli.load`, and docs/load.md describes it."""

import json
import math
import os
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trimtab_cli.output import JsonOption, complain, note, print_json, say
from trimtab_core.errors import InvalidInputError
from trimtab_core.trials import LOGGED_PREFIX, TRIAL_VARIABLE
from trimtab_core.units import parse_seconds

if TYPE_CHECKING:
    from trimtab_cli.load.llm.prompts import Prompts
    from trimtab_cli.load.llm.report import Report as TokenReport
    from trimtab_cli.load.report import Report

app = typer.Typer()

_SEARCH_LIMIT_SECONDS = 0.1
_HIGHEST_RATE = 1_000_000
_MOST_CONNECTIONS = 60_000
_LLM = "Language models"
_PROMPT_TOKENS, _OUTPUT_TOKENS = 256, 128


def _option(name: str, metavar: str, text: str, *short: str, topic: str | None = None) -> Any:
    return typer.Option(
        f"--{name}",
        *short,
        metavar=metavar or None,
        help=text,
        envvar=f"TRIMTAB_LOAD_{name.upper().replace('-', '_')}",
        show_envvar=False,
        rich_help_panel=topic,
    )


def _llm(name: str, metavar: str, text: str) -> Any:
    return _option(name, metavar, text, topic=_LLM)


@app.command(
    epilog="Example: trimtab load http://127.0.0.1:8500/predict --limit 200ms -d hello "
    "Example: trimtab load http://127.0.0.1:8000 --api openai --ttft-limit 500ms"
)
def load(
    context: typer.Context,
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
        _option(
            "limit",
            "TIME",
            "The limit on a whole request. Without --api, a search defaults to 100ms.",
        ),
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
        str,
        _option(
            "duration",
            "TIME",
            "How long to search, or to hold. Default: 15s; with --api, a hold takes 30s.",
        ),
    ] = "",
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
        _option(
            "timeout",
            "TIME",
            "When a request has failed. Default: 5s (5m with --api), or twice the limit.",
        ),
    ] = "",
    wait: Annotated[
        str,
        _option(
            "wait", "TIME", "How long the server may take to come up. Default: 5s (10m with --api)."
        ),
    ] = "",
    connections: Annotated[int, _option("connections", "N", "The most that may be open.")] = 1000,
    api: Annotated[str, _llm("api", "openai", "Stream from an OpenAI-compatible server.")] = "",
    model: Annotated[str, _llm("model", "NAME", "Default: the one that the server lists.")] = "",
    endpoint: Annotated[str, _llm("endpoint", "KIND", "chat, the default, or completions.")] = "",
    api_key_env: Annotated[
        str,
        _llm(
            "api-key-env",
            "NAME",
            "The variable with the key. Default: OPENAI_API_KEY, for https or this machine.",
        ),
    ] = "",
    prompt_tokens: Annotated[
        int | None, _llm("prompt-tokens", "N", "The mean length of a prompt. Default: 256.")
    ] = None,
    output_tokens: Annotated[
        int, _llm("output-tokens", "N", "The mean length of a reply.")
    ] = _OUTPUT_TOKENS,
    spread: Annotated[
        float, _llm("spread", "SHARE", "How far lengths lie from their means, such as 0.2.")
    ] = 0,
    shared_prefix: Annotated[
        int, _llm("shared-prefix", "N", "How many of a prompt's tokens all prompts begin with.")
    ] = 0,
    prompts: Annotated[
        Path | None, _llm("prompts", "FILE", "Your own prompts, as lines of JSON.")
    ] = None,
    verbatim: Annotated[
        bool, _llm("verbatim", "", "Send --prompts unchanged, even if the cache has them.")
    ] = False,
    concurrency: Annotated[
        int | None, _llm("concurrency", "N", "Hold this many streams, and do not search.")
    ] = None,
    search: Annotated[
        str, _llm("search", "LOAD", "What to raise: concurrency, the default, or rate.")
    ] = "",
    max_concurrency: Annotated[
        int, _llm("max-concurrency", "N", "The most streams that a search may try.")
    ] = 1024,
    ttft_limit: Annotated[
        str, _llm("ttft-limit", "TIME", "The limit on the time to the first token.")
    ] = "",
    itl_limit: Annotated[
        str, _llm("itl-limit", "TIME", "The limit on a reply's mean time between tokens.")
    ] = "",
    stop_early: Annotated[
        bool, _llm("stop-early", "", "End a held load once it cannot keep to the limits.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Find the highest load that an HTTP or LLM server takes within limits, or hold one load.

    At a rate, requests leave on schedule, answered or not, and latency counts from the time each
    was due. With --api openai, the URL is the server's root, and tokens are counted and timed.
    """
    from trimtab_cli.load.target import read_target

    _check_api(context, api)
    # A trial's RequestTemplate is a whole request, which is of no use where we write the requests.
    variables = {**os.environ, "RequestTemplate": ""} if api else os.environ
    target = read_target(
        url, variables, method=method, headers=header or (), body=body, body_file=body_file
    )
    _check_range("--percentile", percentile, 1, 100)
    _check_range("--max-error-rate", max_error_rate, 0, 1)
    _check_range("--max-rate", max_rate, 0.01, _HIGHEST_RATE)
    _check_range("--connections", connections, 1, _MOST_CONNECTIONS)
    _check_range("--rate", rate, 0.01, max_rate)
    _check_range("--concurrency", concurrency, 1, _MOST_CONNECTIONS)
    _check_range("--max-concurrency", max_concurrency, 1, _MOST_CONNECTIONS)
    latency = _latency_limit(limit, "--limit")
    seconds = parse_seconds(duration, "--duration") if duration else None
    patience = (
        parse_seconds(timeout, "--timeout") if timeout else max(300 if api else 5, 2 * latency)
    )
    wait_seconds = (
        0 if wait in ("0", "0s") else parse_seconds(wait or ("10m" if api else "5s"), "--wait")
    )
    if not api:
        from trimtab_cli.load.run import Plan, run_load
        from trimtab_cli.load.step import Limit

        default_latency = _SEARCH_LIMIT_SECONDS if rate is None else math.inf
        plan = Plan(
            Limit(latency or default_latency, percentile, max_error_rate),
            seconds=seconds or 15,
            timeout=patience,
            wait=wait_seconds,
            connections=connections,
            max_rate=max_rate,
            rate=rate,
        )
        _run(str(target), lambda: run_load(target, plan), as_json)
        return

    from trimtab_cli.load.llm import run as llm
    from trimtab_cli.load.llm.endpoint import read_endpoint
    from trimtab_cli.load.llm.stage import Limits

    server = read_endpoint(target, os.environ, kind=endpoint, model=model, key_variable=api_key_env)
    source = _prompts(
        prompts, prompt_tokens, output_tokens, spread, shared_prefix, verbatim, server.is_chat
    )
    limits = {
        "ttft": _latency_limit(ttft_limit, "--ttft-limit"),
        "itl": _latency_limit(itl_limit, "--itl-limit"),
        "e2e": latency,
    }
    is_open_loop = _is_open_loop(concurrency, rate, search, has_max_rate=max_rate < _HIGHEST_RATE)
    llm_plan = llm.Plan(
        Limits({name: most for name, most in limits.items() if most}, percentile, max_error_rate),
        is_open_loop,
        load=concurrency or rate,
        highest=max_rate if is_open_loop else max_concurrency,
        seconds=seconds,
        timeout=patience,
        wait=wait_seconds,
        connections=connections,
        stop_early=stop_early,
    )
    _run(str(server.target), lambda: llm.run_load(server, source, llm_plan), as_json)


def _run(
    target: str, start: Callable[[], Coroutine[Any, Any, "Report | TokenReport"]], as_json: bool
) -> None:
    import uvloop

    from trimtab_cli.load.trial import Trial

    trial = Trial.find(os.environ)
    note(f"loading {target}")
    report = uvloop.run(start())
    if as_json:
        if os.environ.get(TRIAL_VARIABLE):
            # The document's steps repeat the metrics' names, so a search could not tell them apart.
            print(LOGGED_PREFIX + json.dumps(report.metrics()), file=sys.stderr, flush=True)
        print_json(report.to_plain())
    else:
        say(report.summary, "bold")
        for remark in report.remarks():
            say(remark)
        for group in report.metric_groups():
            say(" ".join(f"{name}={value}" for name, value in group.items()))
    if report.client_bottleneck:
        complain(f"the client was the bottleneck, not the server: {report.client_bottleneck}")
    if trial:
        uvloop.run(trial.save(report.metrics()))
        note(f"saved the result of trial {trial.namespace}/{trial.name}")


def _check_api(context: typer.Context, api: str) -> None:
    if api not in ("", "openai"):
        raise InvalidInputError(f"--api: {api!r} must be openai, or left out for plain HTTP")
    if api and context.params["method"].upper() not in ("", "POST"):
        raise InvalidInputError("--method: --api openai always posts; leave it out")
    for option in () if api else context.command.params:
        source = context.get_parameter_source(option.name or "")
        is_typed = source is not None and source.name == "COMMANDLINE"
        if is_typed and getattr(option, "rich_help_panel", None) == _LLM:
            raise InvalidInputError(
                f"{option.opts[0]}: it is for language models; add --api openai"
            )


def _is_open_loop(
    concurrency: int | None, rate: float | None, search: str, *, has_max_rate: bool
) -> bool:
    if search not in ("", "concurrency", "rate"):
        raise InvalidInputError(f"--search: {search!r} must be concurrency or rate")
    given = {"--concurrency": concurrency, "--rate": rate, "--search": search}
    if len(names := [name for name, value in given.items() if value]) > 1:
        raise InvalidInputError(f"{names[1]}: {names[0]} is given too; give only one of them")
    is_open_loop = bool(rate) or search == "rate"
    if has_max_rate and not is_open_loop:
        raise InvalidInputError("--max-rate: add --search rate, or use --max-concurrency")
    return is_open_loop


def _prompts(
    file: Path | None,
    prompt_tokens: int | None,
    output_tokens: int,
    spread: float,
    shared_prefix: int,
    verbatim: bool,
    is_chat: bool,
) -> "Prompts":
    from trimtab_cli.load.llm.prompt_file import MAX_TOKENS, read_prompts
    from trimtab_cli.load.llm.prompts import OwnPrompts, RandomPrompts

    _check_range("--prompt-tokens", prompt_tokens, 1, MAX_TOKENS)
    _check_range("--output-tokens", output_tokens, 1, MAX_TOKENS)
    if file is None:
        if verbatim:
            raise InvalidInputError("--verbatim: it is for your own prompts; add --prompts")
        prompt_tokens = prompt_tokens or _PROMPT_TOKENS
        _check_range("--spread", spread, 0, 1)
        if not 0 <= shared_prefix < prompt_tokens:
            raise InvalidInputError(
                f"--shared-prefix: it is a part of the prompt, so {shared_prefix} must be from 0 "
                f"to {prompt_tokens - 1}; lower it, or raise --prompt-tokens"
            )
        return RandomPrompts(prompt_tokens, output_tokens, spread, shared_prefix)
    if prompt_tokens or spread or shared_prefix:
        raise InvalidInputError(
            "--prompts: the file decides the prompts; "
            "leave out --prompt-tokens, --spread and --shared-prefix"
        )
    return OwnPrompts(read_prompts(file, output_tokens, chat=is_chat), verbatim)


def _check_range(option: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not low <= value <= high:
        shown = value if isinstance(value, int) else f"{value:g}"
        raise InvalidInputError(f"{option}: {shown} must be from {low:g} to {high:,.10g}")


def _latency_limit(text: str, option: str) -> float:
    """The limit in seconds, or 0 if none is given."""
    # Elsewhere a bare number is seconds, but whoever writes `--limit 50` means milliseconds.
    if text.strip()[-1:].isdigit():
        raise InvalidInputError(f"{option}: {text!r} must be a time with its unit, like 50ms or 2s")
    return parse_seconds(text, option) if text else 0
