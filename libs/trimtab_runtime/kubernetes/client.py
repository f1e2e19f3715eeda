"""Calls to the Kubernetes API.

They go through aiohttp and not kr8s, which answers any 403 by closing its one session, and with it
every watch that is open.

Any call may raise `UnavailableError`, and a write that does may or may not have happened.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

import aiohttp
from yarl import URL

from trimtab_core import errors
from trimtab_runtime.kubernetes.kinds import SERVICE_ACCOUNT, Kind, Object, api_path
from trimtab_runtime.kubernetes.login import Login, find_login
from trimtab_runtime.telemetry import Timer

_timer = Timer("kubernetes", "Calls to the Kubernetes API")

_CALL_SECONDS = 30
_CONNECT_SECONDS = 10
# The server ends a watch after this long, so a longer silence means a dead connection.
_WATCH_SECONDS = 240
_PAGE_SIZE = 500


class ExpiredError(errors.WrongStateError):
    """410 Gone: the server no longer remembers that version, so list again."""


_ERROR_FOR: dict[int, type[errors.TrimtabError]] = {
    400: errors.InvalidInputError,
    403: errors.AccessDeniedError,
    404: errors.NotFoundError,
    405: errors.InvalidInputError,
    409: errors.WrongStateError,
    410: ExpiredError,
    413: errors.LimitExceededError,
    415: errors.InvalidInputError,
    422: errors.InvalidInputError,
}


class Kubernetes:
    """Connects at the first call. `labels` and `fields` are selectors, written as for kubectl."""

    def __init__(self, service_name: str) -> None:
        self._service_name = service_name
        self._session: aiohttp.ClientSession | None = None
        self._login: Login | None = None
        self._logging_in = asyncio.Lock()

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def kind(self, api_version: str, name: str) -> Kind:
        """Look a kind up in the cluster. Raises `NotFoundError` if it serves no such kind."""
        with suppress(errors.NotFoundError):
            for resource in (await self._call("GET", api_path(api_version)))["resources"]:
                if resource["kind"] == name and "/" not in resource["name"]:
                    return Kind(api_version, name, resource["name"], resource["namespaced"])
        raise errors.NotFoundError(
            f"the cluster has no kind {name} in {api_version}; install its CRD"
        )

    async def get(self, kind: Kind, namespace: str, name: str) -> Object | None:
        """The object, or None if there is no such object or no such kind."""
        with suppress(errors.NotFoundError):
            return await self._call("GET", kind.path(namespace, _required(name)))
        return None

    async def find(
        self, kind: Kind, namespace: str = "", *, labels: str = "", fields: str = ""
    ) -> list[Object]:
        """The objects that match, and none if the cluster has no such kind."""
        found: list[Object] = []
        with suppress(errors.NotFoundError):
            async for objects, _ in self.pages(kind, namespace, labels=labels, fields=fields):
                found += objects
        return found

    async def pages(
        self, kind: Kind, namespace: str = "", *, labels: str = "", fields: str = ""
    ) -> AsyncIterator[tuple[list[Object], str]]:
        """A list in parts, each with the version to watch from."""
        query = {"labelSelector": labels, "fieldSelector": fields, "limit": str(_PAGE_SIZE)}
        while True:
            page = await self._call("GET", kind.path(namespace), query)
            # A list leaves these out of its items, if their kind is built in.
            typed = {"apiVersion": kind.api_version, "kind": kind.name}
            yield [typed | item for item in page["items"]], page["metadata"]["resourceVersion"]
            query["continue"] = page["metadata"].get("continue", "")
            if not query["continue"]:
                return

    async def watch(
        self, kind: Kind, namespace: str = "", *, after: str, labels: str = "", fields: str = ""
    ) -> AsyncGenerator[tuple[str, Object], None]:
        """ADDED, MODIFIED, DELETED or BOOKMARK, and the object, until the server hangs up.

        `Mirror` builds on this a watch that never ends.
        """
        query = {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(_WATCH_SECONDS),
            "resourceVersion": after,
            "labelSelector": labels,
            "fieldSelector": fields,
        }
        pending = b""
        async with aclosing(self.stream(kind.path(namespace), query)) as chunks:
            async for chunk in chunks:
                *lines, pending = (pending + chunk).split(b"\n")
                for event in map(json.loads, filter(None, lines)):
                    if event["type"] == "ERROR":
                        raise _error_for(event["object"].get("code", 500), event["object"])
                    yield event["type"], event["object"]

    async def create(self, kind: Kind, body: Mapping[str, Any]) -> Object:
        """Raises `AlreadyExistsError` if the name is taken."""
        path = kind.path(body["metadata"].get("namespace", ""))
        return await self._call("POST", path, body=body)

    async def replace(self, kind: Kind, body: Mapping[str, Any], *subresource: str) -> Object:
        """Raises `WrongStateError` if `body` names a resourceVersion that is not the latest."""
        metadata = body["metadata"]
        path = kind.path(metadata.get("namespace", ""), _required(metadata["name"]), *subresource)
        return await self._call("PUT", path, body=body)

    async def patch(
        self, kind: Kind, namespace: str, name: str, change: Mapping[str, Any], *subresource: str
    ) -> Object:
        """A JSON merge patch: None removes a key. A resourceVersion in it works as in `replace`."""
        path = kind.path(namespace, _required(name), *subresource)
        return await self._call("PATCH", path, body=change, media="application/merge-patch+json")

    async def apply(self, kind: Kind, body: Mapping[str, Any]) -> Object:
        """Server-side apply, taking over the fields that others have set."""
        metadata = body["metadata"]
        path = kind.path(metadata.get("namespace", ""), _required(metadata["name"]))
        query = {"fieldManager": self._service_name, "force": "true"}
        return await self._call("PATCH", path, query, body, "application/apply-patch+yaml")

    async def delete(
        self,
        kind: Kind,
        namespace: str,
        name: str,
        *,
        uid: str = "",
        foreground: bool = False,
        grace_seconds: int | None = None,
    ) -> bool:
        """Delete an object and what it owns. False if there is none, or none with this uid.

        With `foreground`, the object stays in sight until what it owns has gone.
        """
        options = {
            "propagationPolicy": "Foreground" if foreground else "Background",
            "preconditions": {"uid": uid} if uid else {},
            "gracePeriodSeconds": grace_seconds,
        }
        try:
            await self._call("DELETE", kind.path(namespace, _required(name)), body=options)
        except (errors.NotFoundError, errors.WrongStateError):
            return False
        return True

    async def token_of(self, namespace: str, account: str, seconds: int) -> str:
        """A new token of a service account. The server gives none for under ten minutes."""
        path = SERVICE_ACCOUNT.path(namespace, _required(account), "token")
        made = await self._call("POST", path, body={"spec": {"expirationSeconds": seconds}})
        return str(made["status"]["token"])

    async def stream(self, path: str, query: Mapping[str, str]) -> AsyncGenerator[bytes, None]:
        """Any GET, such as of a log, in pieces. A silence of some minutes is `UnavailableError`."""
        async with self._request("GET", path, query, endless=True) as response:
            async for chunk in response.content.iter_any():
                yield chunk

    async def _call(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        body: Mapping[str, Any] | None = None,
        media: str = "application/json",
    ) -> Object:
        data = None if body is None else json.dumps(body, default=str).encode()
        with _timer.time(method):
            async with self._request(method, path, query, data, media) as response:
                answer: Object = json.loads(await response.read())
        return answer

    @asynccontextmanager
    async def _request(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None,
        data: bytes | None = None,
        media: str = "application/json",
        *,
        endless: bool = False,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        async with self._logging_in:
            login = self._login = self._login or await find_login()
        if self._session is None:
            # Every watch and every followed log holds a connection, so their number has no cap.
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0), headers={"User-Agent": self._service_name}
            )
        given = {key: value for key, value in (query or {}).items() if value}
        timeout = aiohttp.ClientTimeout(
            total=None if endless else _CALL_SECONDS,
            sock_connect=_CONNECT_SECONDS,
            sock_read=_WATCH_SECONDS + _CALL_SECONDS,
        )
        try:
            async with self._session.request(
                method,
                URL(login.server + path, encoded=True).with_query(given),
                data=data,
                headers={"Content-Type": media, **login.headers},
                ssl=login.tls,
                server_hostname=login.server_name,
                proxy=login.proxy,
                timeout=timeout,
                allow_redirects=False,
            ) as response:
                if response.status == 401:
                    # Tokens are rotated, so the next call reads the credentials again.
                    self._login = None
                    raise errors.UnavailableError("Kubernetes refused the credentials; renew them")
                if response.status >= 300:
                    raise _error_for(response.status, _status(await response.read()))
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise errors.UnavailableError(
                f"Kubernetes cannot be reached ({type(error).__name__}); try again when it is back"
            ) from error


def _required(name: str) -> str:
    """Refuse an empty name, with which a call would be about the whole collection."""
    if not name:
        raise errors.InvalidInputError("metadata.name: must not be empty")
    return name


def _status(body: bytes) -> Mapping[str, Any]:
    with suppress(ValueError):
        if isinstance(status := json.loads(body), dict):
            return status
    return {"message": body.decode(errors="replace")}


def _error_for(code: int, status: Mapping[str, Any]) -> errors.TrimtabError:
    message = f"Kubernetes: {str(status.get('message') or code).strip()[:1000]}"
    if status.get("reason") == "AlreadyExists":
        return errors.AlreadyExistsError(message)
    return _ERROR_FOR.get(code, errors.UnavailableError)(message)
