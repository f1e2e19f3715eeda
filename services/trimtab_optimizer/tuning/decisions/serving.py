"""What is particular to a search whose trials start a server and load it."""

import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import PurePath

from trimtab_core.errors import InvalidInputError
from trimtab_core.terms import format_limit, watched_metrics
from trimtab_experiments.workload import PORT_PLACEHOLDER
from trimtab_optimizer.tuning.decisions import hopeless
from trimtab_protos.trimtab.optimizer.v1 import ExperimentSpec, Limit

READY_SECONDS = 1200
# The port in the commands that a result shows.
DEPLOY_PORT = 8000
# The variables that stand for the flags of `trimtab load`.
LOAD_VARIABLES = "TRIMTAB_LOAD_"

_MAX_READY_SECONDS = 10**9
_FIXED_ADDRESS = re.compile(r"(?:localhost|127\.0\.0\.1|0\.0\.0\.0):[0-9]+")
_LOAD_LATENCY = re.compile(r"(ttft|itl|e2e)_p(50|90|95|99)_ms")
_LOAD_LIMITS = {"ttft": "TTFT_LIMIT", "itl": "ITL_LIMIT", "e2e": "LIMIT"}
# With one of these, the load's own limits would change the figures that the search goes by.
_DEPENDS_ON_LIMITS = ("goodput", "within_limit", "stopped_early")
_LIMIT_FLAGS = {"--ttft-limit", "--itl-limit", "--limit", "--max-error-rate"}
# A search that names one of these has said for itself how much may go wrong.
_OUTCOMES = {"errors", "error_rate", "within_limit"}
# The default of `trimtab load`.
_MAX_ERROR_RATE = 0.01


def check_server(spec: ExperimentSpec) -> None:
    assert spec.command is not None
    assert spec.command.server is not None
    client, server = spec.command.words, spec.command.server
    if not (server.words and server.words[0]):
        raise InvalidInputError("serve: it is empty; give the server's command, with {port}")
    if any("\0" in word for word in server.words):
        raise InvalidInputError("serve: it must not hold a NUL character")
    if any(parameter.name == "port" for parameter in spec.parameters):
        raise InvalidInputError("param port: {port} is the server's free port; use another name")
    if not _has_port(server.words):
        raise InvalidInputError(
            "serve: it has no {port}; tell the server to listen there, as in --port {port}"
        )
    if not _has_port(client) and (fixed := _FIXED_ADDRESS.search(" ".join(client))):
        raise InvalidInputError(
            f"command: it would load {fixed[0]} and not the trial's server; write {{port}} there"
        )
    if not re.fullmatch(r"|tcp|/[!-~]{0,2000}", server.ready):
        raise InvalidInputError(f"ready: {server.ready[:60]!r} must be tcp, or a path like /health")
    if not 0 <= server.ready_seconds <= _MAX_READY_SECONDS:
        raise InvalidInputError(f"ready_seconds: it must be from 0 to {_MAX_READY_SECONDS}")


def is_reusable(spec: ExperimentSpec) -> bool:
    """A server keeps the memory of its earlier loads, so a search that goes by that restarts it."""
    server = spec.command.server if spec.command else None
    return bool(server and not server.restart) and "peak_memory_mib" not in watched_metrics(spec)


def scheme_of(client: Sequence[str]) -> str:
    """What the client speaks to the server, as far as its words tell."""
    for word in client:
        if match := re.search(r"(https?)://[^/\s]*(?:\{port\}|TRIMTAB_PORT)", word):
            return match[1]
    return "http" if _is_trimtab_load(client) else ""


def add_implied_limit(spec: ExperimentSpec) -> list[str]:
    """Holds a search to the terms of its `trimtab load`. Returns a note if that adds a limit.

    A server that drops requests answers the others sooner, so it could otherwise win.
    """
    command, watched = spec.command, watched_metrics(spec)
    if not command or command.parser or not _is_trimtab_load(command.words):
        return []
    flags = _load_flags(spec, command.words)
    if not (command.server or "--api" in flags) or _OUTCOMES.intersection(watched):
        return []
    # Goodput leaves out the requests that fail or break a limit, so those need not rule it out.
    by_goodput = any(metric.startswith("goodput") for metric in watched)
    if flags & _LIMIT_FLAGS and not by_goodput:
        limit = Limit("within_limit", ">=", 1)
    elif "--max-error-rate" not in flags:
        limit = Limit("error_rate", "<=", _MAX_ERROR_RATE)
    else:
        return []
    spec.limits.append(limit)
    return [
        f"a winner must also meet {format_limit(limit)}, as the load asks; "
        f"a --limit on {limit.metric} replaces that"
    ]


def load_limits(spec: ExperimentSpec, client: Sequence[str]) -> list[tuple[str, str]]:
    """Variables that make a fixed `trimtab load` end once a limit of the search is beyond saving.

    The limits are widened, so that a near miss is still measured in full.
    """
    flags = _load_flags(spec, client)
    if (
        not (_is_trimtab_load(client) and "--api" in flags)
        or not flags & {"--concurrency", "--rate"}
        or flags & {*_LIMIT_FLAGS, "--percentile"}
        or any(metric.startswith(_DEPENDS_ON_LIMITS) for metric in watched_metrics(spec))
    ):
        return []
    variables: dict[str, str] = {}
    for limit in spec.limits:
        match = _LOAD_LATENCY.fullmatch(limit.metric)
        # The load takes one percentile for all its limits.
        if (
            match
            and limit.comparison.startswith("<")
            and limit.bound >= 1
            and variables.setdefault("PERCENTILE", match[2]) == match[2]
        ):
            variables[_LOAD_LIMITS[match[1]]] = f"{hopeless.beyond_saving(spec, limit.bound):.0f}ms"
    if variables:
        # Errors must not end it, since the search may allow more of them than the load does.
        variables |= {"STOP_EARLY": "1", "MAX_ERROR_RATE": "1"}
    return [(LOAD_VARIABLES + name, value) for name, value in variables.items()]


def _load_flags(spec: ExperimentSpec, client: Sequence[str]) -> set[str]:
    """The flags that the load may get, in its command or through a parameter."""
    flags = {word.partition("=")[0] for word in client}
    for name in (each.name for each in spec.parameters if each.name.startswith(LOAD_VARIABLES)):
        flags.add("--" + name.removeprefix(LOAD_VARIABLES).lower().replace("_", "-"))
    return flags


def _has_port(words: Sequence[str]) -> bool:
    return any(PORT_PLACEHOLDER.search(word) or "TRIMTAB_PORT" in word for word in words)


def _is_trimtab_load(words: Sequence[str]) -> bool:
    return any((PurePath(one).name, two) == ("trimtab", "load") for one, two in pairwise(words))
