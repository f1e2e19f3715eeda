"""Sends one message: as JSON to a webhook, or through Apprise to any service that it knows.

A URL is a secret, and the errors and logs of libraries quote it. So none of their words is passed
on: every reason given here is our own.
"""

import asyncio
import dataclasses
import logging
import re
import threading
from concurrent.futures import Future
from typing import TYPE_CHECKING

import aiohttp
from yarl import URL

from trimtab_collector.notifications.decisions.message import Message
from trimtab_core.errors import InvalidInputError

if TYPE_CHECKING:
    from apprise import NotifyBase

WEBHOOK = "webhook"
SEND_SECONDS = 30
_MAX_URL_CHARACTERS = 4096
_SILENT = f"it did not answer within {SEND_SECONDS} s"
_UNREACHABLE = "it could not be reached; check its address, and the collector's network"
_STATUS_IN_LOG = re.compile(r"\berror=([1-5]\d\d)\b")

for _library in ("apprise", "urllib3", "requests_oauthlib", "oauthlib"):
    logging.getLogger(_library).propagate = False
    logging.getLogger(_library).addHandler(logging.NullHandler())


async def service_of(url: str) -> str:
    """Checks the URL without calling it, and names its kind of service."""
    if len(url) > _MAX_URL_CHARACTERS or not url.isprintable() or " " in url:
        raise InvalidInputError(
            f"url: give one URL, without spaces, of at most {_MAX_URL_CHARACTERS:,} characters"
        )
    if (service := await asyncio.to_thread(_in_apprise, url)) is not None:
        return str(service.service_name)
    if not _is_http(url):
        raise InvalidInputError(
            "url: it is neither a webhook's https:// URL nor a complete one of Apprise's, such as "
            "slack://TOKEN_A/TOKEN_B/TOKEN_C"
        )
    return WEBHOOK


async def send(service: str, url: str, message: Message) -> str:
    """Returns why the destination did not take the message, or nothing if it did."""
    try:
        async with asyncio.timeout(SEND_SECONDS):
            return await (_post if service == WEBHOOK else _notify_in_thread)(url, message)
    except TimeoutError:
        return _SILENT
    except aiohttp.ClientSSLError:
        return "its certificate is not trusted; name its authority in the collector's SSL_CERT_FILE"
    except aiohttp.ClientConnectionError:
        return _UNREACHABLE
    except Exception as error:
        return f"sending failed with {type(error).__name__}"


async def _post(url: str, message: Message) -> str:
    async with (
        aiohttp.ClientSession(trust_env=True) as session,
        # A redirect would turn the POST into a GET, which succeeds and delivers nothing.
        session.post(
            URL(url, encoded=url.isascii()),
            json=dataclasses.asdict(message),
            headers={"Idempotency-Key": message.id, "User-Agent": "Trimtab"},
            allow_redirects=False,
        ) as reply,
    ):
        return "" if 200 <= reply.status < 300 else _refusal(reply.status)


async def _notify_in_thread(url: str, message: Message) -> str:
    """In a pool, slow destinations would hold up the others, and the collector's exit."""
    outcome: Future[str] = Future()
    outcome.set_running_or_notify_cancel()

    def notify() -> None:
        try:
            outcome.set_result(_notify(url, message))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=notify, name="notification", daemon=True).start()
    return await asyncio.wrap_future(outcome)


def _notify(url: str, message: Message) -> str:
    import apprise

    if (service := _in_apprise(url)) is None:
        return "Apprise no longer knows its URL; add it again with --replace"
    # Apprise would give up after 4 s, and a slow service would get the message again and again.
    service.socket_read_timeout = SEND_SECONDS
    with apprise.Apprise(service, asset=service.asset).notify(
        message.body, message.title, apprise.NotifyType.WARNING, apprise.NotifyFormat.TEXT
    ) as result:
        if result:
            return ""
        logged = " ".join(entry.message for entry in result.logs())
    if status := _STATUS_IN_LOG.search(logged):
        return _refusal(int(status[1]))
    if "connection error" in logged.lower():
        return _UNREACHABLE
    return "Apprise could not deliver to it; `apprise -vv -b test URL` shows why"


def _in_apprise(url: str) -> "NotifyBase | None":
    import apprise  # It loads a hundred plugins, which a collector without destinations is spared.

    # With a timeout of its own, Apprise would use one pool of threads for all destinations.
    asset = apprise.AppriseAsset(
        app_id="Trimtab",
        app_desc="Trimtab",
        service_timeout=0,
        async_mode=False,
        http_redirects=False,
    )
    try:
        return apprise.Apprise.instantiate(url, asset)
    except Exception:
        return None


def _is_http(url: str) -> bool:
    try:
        parsed = URL(url)
        return parsed.scheme in ("http", "https") and bool(parsed.host and parsed.port)
    except ValueError:
        return False


def _refusal(status: int) -> str:
    return f"it answered with HTTP status {status}"
