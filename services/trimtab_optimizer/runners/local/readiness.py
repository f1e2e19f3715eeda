"""Tells whether the server of `tune --serve` is ready, whatever kind of server it is.

llama.cpp and SGLang listen at once and answer /health with 503 while they load. vLLM and Uvicorn
listen only when they are ready. Gunicorn accepts connections at once, and answers when it is ready.
"""

import asyncio
import re
import ssl
from contextlib import suppress
from urllib.parse import quote

from trimtab_experiments.workload import Server
from trimtab_optimizer.runners.machine import ports

TCP = "tcp"

_UNAVAILABLE = (502, 503, 504)
# SGLang generates a token to answer, which takes a while the first time.
_HTTP_SECONDS = 30.0
# A server that stays silent for this long is taken to be waiting for a protocol of its own.
_SILENT_SECONDS = 2.0


async def listening_host(port: int) -> str | None:
    """`localhost` may have meant either of these to the server."""
    for host in (ports.HOST, "::1"):
        if await ports.is_open(host, port):
            return host
    return None


async def why_not_ready(server: Server, port: int) -> str | None:
    """Probe it once. None means that it is ready."""
    if not (host := await listening_host(port)):
        return f"nothing listens on its port, {port}"
    if server.ready == TCP:
        return None
    path, is_http = server.ready or "/health", bool(server.ready or server.scheme)
    try:
        async with asyncio.timeout(_HTTP_SECONDS if is_http else _SILENT_SECONDS):
            status = await _status(host, port, path, secure=server.scheme == "https")
    except (OSError, ValueError):
        status = None
    if status is None:
        return f"it gives no HTTP answer to {path}" if is_http else None
    is_ready = status < 400 if server.ready else status not in _UNAVAILABLE
    return None if is_ready else f"{path} answers {status}"


async def _status(host: str, port: int, path: str, *, secure: bool) -> int | None:
    """The status of a GET, or None if the answer is not HTTP."""
    context = None
    if secure:
        # Only a status is read, from a server of our own whose certificate names another host.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    reader, writer = await asyncio.open_connection(host, port, ssl=context)
    try:
        target = quote(path, safe="/?&=%:+,")
        head = f"GET {target} HTTP/1.1\r\nHost: localhost:{port}\r\nConnection: close\r\n\r\n"
        writer.write(head.encode())
        match = re.match(rb"HTTP/[0-9.]+ ([0-9]{3})", await reader.readline())
        # To hang up on the rest of the answer would put an error in the server's log.
        with suppress(OSError):
            async with asyncio.timeout(_SILENT_SECONDS / 4):
                while match and await reader.read(2**16):
                    pass
        return int(match[1]) if match else None
    finally:
        writer.close()
