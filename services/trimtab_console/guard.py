"""Who may see a page, and who may change something.

A browser sends a host's cookies to every port of it, and on a shared machine another port may be
another user's. So the cookie only allows reading. A change, which can run a command, also needs a
key that signing in leaves in the page's own storage, which is per port. No other site can read
that key or set its header, so it stops forged requests too.
"""

import hmac
import re
from urllib.parse import urlsplit

from aiohttp import web

from trimtab_console.identities import Identities
from trimtab_console.proxy import visitor_by_proxy
from trimtab_console.sessions import Sessions
from trimtab_console.settings import LOOPBACK, ConsoleSettings
from trimtab_console.visitors import Visitor
from trimtab_core.access import sign_in
from trimtab_core.errors import AccessDeniedError, UnauthenticatedError
from trimtab_runtime.access import Identity

KEY_HEADER = "X-Trimtab-Key"
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data:; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

# How a browser says that it loads a page ahead, and what previewers call themselves.
_PREFETCH_HEADERS = ("Sec-Purpose", "Purpose", "X-Purpose", "X-Moz")
_PREVIEWERS = re.compile(r"bot|preview|crawl|spider|externalhit|whatsapp|office", re.IGNORECASE)


class NotSignedInError(UnauthenticatedError):
    """The visitor has shown nothing, so the sign-in page has no refusal to explain."""


class Guard:
    def __init__(
        self,
        settings: ConsoleSettings,
        admin_token: str,
        sessions: Sessions,
        identities: Identities,
    ) -> None:
        self._settings = settings
        self._sessions = sessions
        self._identities = identities
        self._url = settings.console_url
        self._is_secure = self._url.startswith("https:") or settings.tls_cert_file is not None
        self._hosts = settings.allowed_hosts
        self._secret = admin_token
        # Two homes' consoles on one host must not overwrite each other's cookie.
        self._cookie = f"trimtab-{sign_in.signature(self._secret, 'cookie')[:8]}"

    def check_source(self, request: web.Request) -> None:
        """Refuse a host name that is not ours, and a change that another site asks for."""
        host = request.headers.get("Host", "").lower()
        if _host_name(host) not in self._hosts:
            raise AccessDeniedError(
                f"Host: the console does not answer to {host[:100]!r}; if that name is its own, "
                "add it to TRIMTAB_CONSOLE_HOSTS"
            )
        if request.method in ("GET", "HEAD"):
            return
        ours = (f"http://{host}", f"https://{host}", self._url or None, None)
        site = request.headers.get("Sec-Fetch-Site", "same-origin")
        if request.headers.get("Origin") not in ours or site not in ("same-origin", "none"):
            raise AccessDeniedError("Origin: only the console's own pages may change things")

    async def identify(self, request: web.Request) -> Visitor:
        is_change = request.method not in ("GET", "HEAD")
        if visitor := visitor_by_proxy(self._settings, request):
            # The proxy's cookie goes with another site's form too, but no form can set a header.
            if is_change and KEY_HEADER not in request.headers:
                raise AccessDeniedError(f"{KEY_HEADER}: only the console's pages may change things")
            return visitor
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        # Any other scheme is that of a proxy in front of us.
        if scheme.lower() == "bearer":
            return Visitor.of(await self._identities.of_token(token.strip()))
        session = self._session_of(request)
        if not session or await self._sessions.has_ended(sign_in.id_of(session)):
            raise NotSignedInError("sign in with the link that `trimtab console` prints")
        visitor = Visitor.of(await self._holder_of(session))
        if is_change and not _same(request.headers.get(KEY_HEADER, ""), self._key_of(session)):
            raise AccessDeniedError(
                "this browser may look but not change; sign in again with the link that "
                "`trimtab console` prints"
            )
        return visitor

    async def sign_in(
        self, request: web.Request, response: web.StreamResponse, *, code: str = "", token: str = ""
    ) -> str:
        """Start a session for a link's code or a token. Returns its key for changes."""
        if code:
            self.check_link(code)
            identity = await self._holder_of(code)
            await self._sessions.use_link(sign_in.id_of(code))
        else:
            try:
                identity = Visitor.of(await self._identities.of_token(token.strip())).reads
            except (UnauthenticatedError, AccessDeniedError) as error:
                # The services' cure for an unknown token is meant for a terminal.
                reason = str(error).partition("; check TRIMTAB_TOKEN")[0]
                raise UnauthenticatedError(f"this token cannot sign in: {reason}") from None
        # End the browser's former session, or a page opened in it would outlast a sign-out.
        await self._end_session(request)
        token_id = "" if identity is self._identities.admin else identity.token_id
        session = sign_in.issue(self._secret, sign_in.SESSION, sign_in.SESSION_SECONDS, token_id)
        self._sessions.begin(sign_in.id_of(session))
        response.set_cookie(
            self._cookie,
            session,
            max_age=sign_in.SESSION_SECONDS,
            httponly=True,
            samesite="Lax",
            secure=self._is_secure or None,
        )
        return self._key_of(session)

    def check_link(self, code: str) -> None:
        if not sign_in.is_valid(self._secret, sign_in.LINK, code):
            raise UnauthenticatedError("That link has expired, or is another console's.")

    async def sign_out(self, request: web.Request, response: web.StreamResponse) -> None:
        await self._end_session(request)
        response.del_cookie(self._cookie)

    async def _holder_of(self, code: str) -> Identity:
        """Whose a link or a session is, once its signature has been checked."""
        token_id = sign_in.token_id_of(code)
        return await self._identities.of_token_id(token_id) if token_id else self._identities.admin

    async def _end_session(self, request: web.Request) -> None:
        if session := self._session_of(request):
            await self._sessions.end(sign_in.id_of(session))

    def _session_of(self, request: web.Request) -> str:
        """The session in the request's cookie, or empty if that is not ours or has expired."""
        session = request.cookies.get(self._cookie, "")
        return session if sign_in.is_valid(self._secret, sign_in.SESSION, session) else ""

    def _key_of(self, session: str) -> str:
        return sign_in.signature(self._secret, "key", session)


def may_be_a_preview(request: web.Request) -> bool:
    """A preview must neither use a link up nor be given a session.

    Other machines' previews can pass for a browser, but cannot ask for a loopback address.
    """
    return (
        request.method != "GET"
        or _host_name(request.headers.get("Host", "").lower()) not in LOOPBACK
        or "X-Forwarded-For" in request.headers
        or any(header in request.headers for header in _PREFETCH_HEADERS)
        or _PREVIEWERS.search(request.headers.get("User-Agent", "")) is not None
    )


def _host_name(header: str) -> str | None:
    try:
        parts = urlsplit(f"//{header}")
    except ValueError:
        return None
    return parts.hostname if parts.netloc == header and "@" not in header else None


def _same(given: str, known: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), known.encode())
