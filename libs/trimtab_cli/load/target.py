"""The request to send, from the options and from the variables that a trial's client gets."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from trimtab_core.errors import InvalidInputError
from trimtab_core.files import encoding_of, read_bytes
from trimtab_core.masking import mask_text

_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]")
_MAX_BODY_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Target:
    url: str
    method: str = "GET"
    headers: tuple[tuple[str, str], ...] = ()
    body: bytes | None = None

    def __str__(self) -> str:
        """The method and the URL, without the login and the query, which may hold secrets."""
        parts = urlsplit(self.url)
        address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        return f"{self.method} {mask_text(address)}"


def read_target(
    url: str,
    environment: Mapping[str, str],
    *,
    method: str = "",
    headers: Sequence[str] = (),
    body: str | None = None,
    body_file: Path | None = None,
) -> Target:
    address = _url(url.strip(), environment.get("ServiceName", ""))
    content = _body(body, body_file, environment.get("RequestTemplate", ""))
    method = method.upper() or ("GET" if content is None else "POST")
    if not _TOKEN.fullmatch(method):
        raise InvalidInputError(f"--method: {method!r} is not an HTTP method, such as GET or POST")
    pairs = [_header(header) for header in headers]
    names = {name.lower() for name, _ in pairs}
    if "authorization" in names and "@" in urlsplit(address).netloc:
        raise InvalidInputError("--header: the URL has a login too; give only one of them")
    if content and "content-type" not in names and (document := _as_json(content)):
        content = document
        pairs.append(("Content-Type", "application/json"))
    return Target(address, method, tuple(pairs), content)


def _as_json(content: bytes) -> bytes | None:
    """JSON travels as UTF-8 with no byte order mark, however an editor saved it."""
    try:
        text = content.decode(encoding_of(content))
    except UnicodeDecodeError:
        return None
    return text.encode() if text.lstrip()[:1] in ("{", "[") else None


def _url(text: str, service: str) -> str:
    if not text or text.startswith("/"):
        if not service:
            raise InvalidInputError(
                "URL: give one, such as http://127.0.0.1:8500/predict; "
                "only in a trial does the host come from ServiceName"
            )
        text = service + (text or "/")
    url = text if re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", text) else f"http://{text}"
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna")
        usable = parts.scheme in ("http", "https") and host and b" " not in host and parts.port != 0
    except ValueError:
        usable = False
    if not usable or _CONTROL.search(url):
        raise InvalidInputError(
            f"URL: {mask_text(url)!r} is not an HTTP address; "
            "write it like http://127.0.0.1:8500/predict"
        )
    return url


def _header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not colon or not _TOKEN.fullmatch(name) or _CONTROL.search(value):
        raise InvalidInputError("--header: write each on one line, like 'Accept: text/plain'")
    if name.lower() in ("content-length", "transfer-encoding"):
        raise InvalidInputError(f"--header: {name} follows from the body; leave it out")
    return name, value.strip()


def _body(text: str | None, file: Path | None, template: str) -> bytes | None:
    if file is None:
        return os.fsencode(text) if text is not None else os.fsencode(template) or None
    if text is not None:
        raise InvalidInputError("--body-file: --body is given too; give only one of them")
    return read_bytes(file, "--body-file", _MAX_BODY_BYTES, "send a smaller one")
