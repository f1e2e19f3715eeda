"""The console's sign-in link. It is signed with the admin token, so others ask a service."""

import hmac
import os
import secrets
import time
from collections.abc import Mapping

from trimtab_core import tls
from trimtab_core.home import Home

CONSOLE = "trimtab-console"
CONSOLE_PORT = 9091
LINK_SECONDS = 3600
LINK = "link"
SESSION_SECONDS = 7 * 86400
SESSION = "session"


def console_url() -> str | None:
    """Where a browser finds the console: by the environment, else in the local home."""
    if url := os.environ.get("TRIMTAB_CONSOLE_URL"):
        return url.rstrip("/")
    if address := os.environ.get("TRIMTAB_CONSOLE_ADDR"):
        return web_url(address, os.environ)
    if host := os.environ.get("TRIMTAB_HOST", "").strip("[]"):
        return web_url(f"{f'[{host}]' if ':' in host else host}:{CONSOLE_PORT}", os.environ)
    state = Home.find().state() or {}
    local = state.get("processes", {}).get(CONSOLE)
    return web_url(local["http"], state["tls"]) if local else None


def web_url(address: str, variables: Mapping[str, str]) -> str:
    return f"{'https' if tls.from_variables(variables) else 'http'}://{address}"


def sign_in_link(url: str, admin_token: str) -> str:
    return f"{url}/sign-in?code={issue(admin_token, LINK, LINK_SECONDS)}"


def signature(admin_token: str, purpose: str, text: str = "") -> str:
    message = f"{CONSOLE} {purpose} {text}".encode(errors="replace")
    return hmac.new(admin_token.encode(), message, "sha256").hexdigest()[:32]


def issue(admin_token: str, purpose: str, seconds: float, token_id: str = "") -> str:
    """A signed code for one purpose and a limited time. It reveals no token.

    It stands for the token with that id, or else for the admin token.
    """
    code_id = f"{round(time.time() + seconds)}.{secrets.token_hex(8)}.{token_id}".rstrip(".")
    return f"{code_id}-{signature(admin_token, purpose, code_id)}"


def id_of(given: str) -> str:
    """A code's unique id, which is no secret. It begins with the code's expiry."""
    return given.partition("-")[0]


def token_id_of(given: str) -> str:
    return "".join(id_of(given).split(".")[2:])


def is_valid(admin_token: str, purpose: str, given: str) -> bool:
    """Whether we signed this code and it has not expired. It may still have been used up."""
    code_id, _, signed = given.partition("-")
    expected = signature(admin_token, purpose, code_id)
    return hmac.compare_digest(signed.encode(errors="replace"), expected.encode()) and (
        time.time() < int(code_id.partition(".")[0])
    )
