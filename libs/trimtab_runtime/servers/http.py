"""The HTTP server: health for probes, the process's metrics, and a service's own routes."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from http import HTTPStatus

import prometheus_client
from aiohttp import web
from prometheus_client.metrics_core import Metric

from trimtab_core import errors
from trimtab_core.access import acting
from trimtab_runtime.access import Access, Identity, Rule, caller
from trimtab_runtime.access.identity import set_caller
from trimtab_runtime.access.rules import ADMINS_ONLY, HARMLESS
from trimtab_runtime.access.tokens import Credentials, Tokens, require_certificate
from trimtab_runtime.fairness import Fairness, team_of
from trimtab_runtime.process import cannot_listen
from trimtab_runtime.servers.intake import Intake, arriving
from trimtab_runtime.settings import ProcessSettings
from trimtab_runtime.telemetry import Timer

_timer = Timer("http", "HTTP requests")

HttpHandler = Callable[[web.Request], Awaitable[web.StreamResponse]]
MetricSource = Callable[[], Awaitable[Iterable[Metric]]]

_STATUS_FOR: dict[type[errors.TrimtabError], HTTPStatus] = {
    errors.InvalidInputError: HTTPStatus.BAD_REQUEST,
    errors.NotFoundError: HTTPStatus.NOT_FOUND,
    errors.AlreadyExistsError: HTTPStatus.CONFLICT,
    errors.WrongStateError: HTTPStatus.CONFLICT,
    errors.UnauthenticatedError: HTTPStatus.UNAUTHORIZED,
    errors.AccessDeniedError: HTTPStatus.FORBIDDEN,
    errors.LimitExceededError: HTTPStatus.TOO_MANY_REQUESTS,
    errors.UnavailableError: HTTPStatus.SERVICE_UNAVAILABLE,
}


def status_for(error: errors.TrimtabError) -> HTTPStatus:
    statuses = (status for kind, status in _STATUS_FOR.items() if isinstance(error, kind))
    return next(statuses, HTTPStatus.INTERNAL_SERVER_ERROR)


def credentials_of(request: web.Request) -> Credentials:
    return Credentials(request.headers.get("Authorization"), request.headers.get(acting.HEADER))


async def read_body(request: web.Request) -> bytes:
    if request.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise errors.InvalidInputError("the request is compressed; send it as it is")
    try:
        return await arriving(request.read())
    except web.HTTPRequestEntityTooLarge:
        raise errors.InvalidInputError(
            f"the request is too large: over {request.client_max_size} bytes; send less, or raise "
            "the service's TRIMTAB_MAX_MESSAGE_BYTES"
        ) from None
    except (ConnectionError, web.RequestPayloadError):
        raise errors.InvalidInputError("the request's body is cut short") from None


class HttpServer:
    """`checks` gives each dependency's health. /readyz shows NATS's, but does not depend on it."""

    def __init__(
        self, settings: ProcessSettings, tokens: Tokens, checks: Callable[[], Mapping[str, bool]]
    ) -> None:
        self._settings = settings
        self._tokens = tokens
        self._intake = Intake(settings.max_message_bytes)
        self._checks = checks
        self.fairness = Fairness()
        self.rules: dict[tuple[str, str], Rule] = {}
        self._metric_sources: list[MetricSource] = []
        self._app = web.Application(client_max_size=settings.max_message_bytes)
        self._runner = web.AppRunner(
            self._app, access_log=None, shutdown_timeout=1, auto_decompress=False
        )
        # Unguarded, because a probe has neither a token nor a certificate.
        self._app.router.add_get("/livez", self._live)
        self._app.router.add_get("/readyz", self._ready)
        self.add("GET", "/metrics", self._metrics, Rule(Access.READER, scoped=True))

    def add(self, method: str, path: str, handler: HttpHandler, rule: Rule = ADMINS_ONLY) -> None:
        self.rules[method, path] = rule

        async def guarded(request: web.Request) -> web.StreamResponse:
            try:
                with _timer.time(path):
                    if self._settings.tls_client_ca_file:
                        require_certificate(request.get_extra_info("peercert"))
                    peer = request.get_extra_info("peername")
                    set_caller(await self._tokens.admit(credentials_of(request), rule, peer, path))
                    with ExitStack() as call:
                        if request.body_exists:
                            largest = self._intake.max_message_bytes
                            self._intake.admit(
                                min(request.content_length or largest, largest), call
                            )
                        async with self.fairness.turn(
                            None if rule is HARMLESS else team_of(caller())
                        ):
                            return await handler(request)
            except errors.TrimtabError as error:
                return web.Response(status=status_for(error), text=f"{error}\n")

        self._app.router.add_route(method, path, guarded)

    def add_metrics(self, source: MetricSource) -> None:
        """Ask `source` at each scrape of /metrics. In an outage, its series are absent."""
        self._metric_sources.append(source)

    def is_ready(self) -> bool:
        checks = self._checks()
        return checks["serving"] and checks.get("mongodb", True)

    async def start(self) -> None:
        await self._runner.setup()
        host, port = self._settings.listen_host, self._settings.http_port
        context = self._settings.listening.context()
        try:
            await web.TCPSite(self._runner, host, port, ssl_context=context).start()
        except OSError as error:
            raise cannot_listen(host, port, error) from error

    async def close(self) -> None:
        await self._runner.cleanup()

    async def _live(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _ready(self, request: web.Request) -> web.Response:
        status = HTTPStatus.OK if self.is_ready() else HTTPStatus.SERVICE_UNAVAILABLE
        return web.json_response(self._checks(), status=status)

    async def _metrics(self, request: web.Request) -> web.Response:
        metrics = list(prometheus_client.REGISTRY.collect())
        for source in self._metric_sources:
            with suppress(errors.UnavailableError):
                metrics += await source()
        return await metrics_response(metrics)


async def metrics_response(metrics: Iterable[Metric]) -> web.Response:
    """A caller with only some namespaces gets only the series whose `namespace` label is one."""
    if not (who := caller()).reaches_all:
        metrics = filter(None, (_part_of(metric, who) for metric in metrics))
    parts = []
    for metric in metrics:
        parts.append(prometheus_client.generate_latest(_Collected([metric])))
        # The series of thousands of jobs take seconds to write, and reports must not wait for all.
        await asyncio.sleep(0)
    return web.Response(
        body=b"".join(parts),
        headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"},
    )


def _part_of(metric: Metric, who: Identity) -> Metric | None:
    part = copy.copy(metric)
    part.samples = [
        sample for sample in metric.samples if who.reaches(f"{sample.labels.get('namespace', '')}/")
    ]
    return part if part.samples else None


@dataclass(frozen=True)
class _Collected:
    metrics: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics
