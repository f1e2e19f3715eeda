"""TLS from PEM files, for both ends of a connection. An error names the file's variable."""

import os
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from trimtab_core.errors import InvalidInputError

CA_FILE = "TRIMTAB_TLS_CA_FILE"
CERT_FILE = "TRIMTAB_TLS_CERT_FILE"
KEY_FILE = "TRIMTAB_TLS_KEY_FILE"
CLIENT_CA_FILE = "TRIMTAB_TLS_CLIENT_CA_FILE"
# The ALPN protocol, which gRPC's other implementations require in the handshake.
HTTP2 = "h2"

# The round trips of a TLS 1.2 handshake, which takes the most.
_HANDSHAKE_ROUNDS = 3

_File = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Tls:
    """The authority whose servers to trust, and a certificate of one's own with its key.

    Without `ca_file`, the system's authorities are trusted. The key may be in `cert_file`.
    """

    ca_file: _File = None
    cert_file: _File = None
    key_file: _File = None


def from_variables(variables: Mapping[str, str]) -> Tls | None:
    files = [variables.get(name) or None for name in (CA_FILE, CERT_FILE, KEY_FILE)]
    return Tls(*files) if any(files) else None


def as_variables(tls: Tls | None) -> dict[str, str]:
    """The variables for these files, with absolute paths for a process in another directory."""
    files = {CA_FILE: tls.ca_file, CERT_FILE: tls.cert_file, KEY_FILE: tls.key_file} if tls else {}
    return {name: str(Path(file).absolute()) for name, file in files.items() if file}


def last_changes(tls: Tls | None) -> list[int]:
    """The files' times of modification, by which a renewal is noticed."""
    changes = []
    for file in as_variables(tls).values():
        with suppress(OSError):
            changes.append(Path(file).stat().st_mtime_ns)
    return changes


def client_context(tls: Tls, *protocols: str, prefix: str = "TRIMTAB_TLS") -> ssl.SSLContext:
    context = _context(ssl.PROTOCOL_TLS_CLIENT, protocols)
    if tls.ca_file:
        _trust(context, tls.ca_file, f"{prefix}_CA_FILE")
    else:
        context.load_default_certs()
    _identify(context, tls, prefix)
    return context


@dataclass(frozen=True)
class Listening:
    """A server's TLS. With `client_ca_file` it is mutual."""

    own: Tls = field(default_factory=Tls)
    client_ca_file: _File = None

    def context(self, *protocols: str) -> ssl.SSLContext | None:
        """The server's context, or None for plain text.

        A client's certificate is verified if it shows one. That it must show one is left to the
        server's guard, which can say so in words and can let a health probe through.
        """
        if not self.own.cert_file:
            if self.client_ca_file or self.own.key_file:
                given = CLIENT_CA_FILE if self.client_ca_file else KEY_FILE
                raise InvalidInputError(f"{given}: needs {CERT_FILE} as well")
            return None
        context = _context(ssl.PROTOCOL_TLS_SERVER, protocols)
        _identify(context, self.own, "TRIMTAB_TLS")
        if self.client_ca_file:
            _trust(context, self.client_ca_file, CLIENT_CA_FILE)
            context.verify_mode = ssl.CERT_OPTIONAL
        return context

    def check(self) -> None:
        """Raise for files that cannot be used, or a certificate that no client would accept."""
        if self.own.ca_file:
            client_context(self.own)
        if (server := self.context()) and self.own.cert_file:
            client = client_context(Tls(self.own.cert_file))
            client.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            client.check_hostname = False
            _rehearse(client, server, None)

    def check_among_peers(self, host: str) -> None:
        """Raise unless processes that all have these files can call each other at `host`."""
        self.check()
        if server := self.context():
            _rehearse(client_context(self.own), server, host)
        elif self.own.ca_file:
            raise InvalidInputError(f"{CA_FILE}: the services need {CERT_FILE} as well")


def explain(error: BaseException, tls: Tls | None) -> str:
    """Why a connection that never carried an answer may have failed, and the cure."""
    if isinstance(error, ssl.SSLCertVerificationError):
        reason = error.verify_message.rstrip(".")
        if "mismatch" in reason:
            return f"its certificate is for another name ({reason}); dial a name that it lists"
        if "expired" in reason or "not yet valid" in reason:
            return f"its certificate is out of date ({reason}); renew it, or check the clock"
        return f"its certificate is not trusted ({reason}); set {CA_FILE} to its authority's"
    if tls is None:
        return f"it hung up; if it uses TLS, set {CA_FILE}"
    if isinstance(error, ssl.SSLError) and error.reason in _NOT_TLS:
        return "it does not use TLS; turn that on there, or unset TRIMTAB_TLS_* here"
    if tls.cert_file:
        return f"it hung up; it may not trust the authority of {CERT_FILE}, or not use TLS"
    return "it hung up; it may not use TLS"


_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "PACKET_LENGTH_TOO_LONG")


def _context(side: "ssl._SSLMethod", protocols: tuple[str, ...]) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    if protocols:
        context.set_alpn_protocols(protocols)
    return context


def _trust(context: ssl.SSLContext, file: str | os.PathLike[str], variable: str) -> None:
    with _reading(file, variable, "a certificate"):
        context.load_verify_locations(file)


def _identify(context: ssl.SSLContext, tls: Tls, prefix: str) -> None:
    cert_variable, key_variable = f"{prefix}_CERT_FILE", f"{prefix}_KEY_FILE"

    def refuse_to_ask() -> str:
        raise InvalidInputError(
            f"{key_variable}: the key has a passphrase; `openssl pkey` writes it without"
        )

    if not tls.cert_file:
        if tls.key_file:
            raise InvalidInputError(f"{key_variable}: needs {cert_variable} as well")
        return
    # The certificate is loaded alone first: OpenSSL does not say which file it could not read.
    _trust(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), tls.cert_file, cert_variable)
    with _reading(tls.key_file or tls.cert_file, key_variable, "the certificate's private key"):
        context.load_cert_chain(tls.cert_file, tls.key_file, refuse_to_ask)


@contextmanager
def _reading(file: str | os.PathLike[str], variable: str, content: str) -> Iterator[None]:
    if "-----BEGIN" in str(file):
        raise InvalidInputError(f"{variable}: must be a file's path, and not its content")
    try:
        yield
    except ssl.SSLError as error:
        detail = f" ({error.reason.lower().replace('_', ' ')})" if error.reason else ""
        raise InvalidInputError(
            f"{variable}: {file} does not hold {content} in PEM form{detail}"
        ) from None
    except OSError as error:
        raise InvalidInputError(f"{variable}: cannot read {file} ({error.strerror})") from None


def _rehearse(client: ssl.SSLContext, server: ssl.SSLContext, host: str | None) -> None:
    """Do a handshake in memory, and raise if either end refuses the other's certificate."""
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    calling = client.wrap_bio(back, there, server_hostname=host)
    called = server.wrap_bio(there, back, server_side=True)
    as_server = f"at {host}, trusting {CA_FILE}" if host else "as a server's"
    as_client = f"as a client's, trusting {CLIENT_CA_FILE}"
    for end, use in [(calling, as_server), (called, as_client)] * _HANDSHAKE_ROUNDS:
        try:
            with suppress(ssl.SSLWantReadError):
                end.do_handshake()
        except ssl.SSLError as error:
            reason = str(getattr(error, "verify_message", error.reason)).rstrip(".")
            raise InvalidInputError(
                f"{CERT_FILE}: the certificate would be refused {use} ({reason}); issue another"
            ) from None
