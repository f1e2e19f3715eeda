"""Asks kubelets for their pods' usage, at their own ports.

The way through the API server takes `nodes/proxy`, which also allows commands in any pod. Most
kubelets sign their own certificates, and any node may be in bad hands. So they never see the
collector's credentials, but a short-lived token of an account that may only read `nodes/stats`.
"""

import asyncio
import ssl
import time

import aiohttp
from yarl import URL

from trimtab_collector.settings import CollectorSettings
from trimtab_core.errors import AccessDeniedError, InvalidInputError, UnavailableError
from trimtab_runtime.kubernetes import Kubernetes

_TOKEN_SECONDS = 600


class KubeletClient:
    def __init__(self, kubernetes: Kubernetes, settings: CollectorSettings) -> None:
        self._kubernetes = kubernetes
        self._account = settings.kubelet_account.split("/")
        self._tls: ssl.SSLContext | bool = False
        if settings.kubelet_ca_file:
            try:
                self._tls = ssl.create_default_context(cafile=settings.kubelet_ca_file)
            except OSError as error:
                raise InvalidInputError(
                    f"TRIMTAB_KUBELET_CA_FILE: {error}; name a PEM file of certificates"
                ) from None
        self._session: aiohttp.ClientSession | None = None
        self._renewing = asyncio.Lock()
        self._token = ""
        self._renew_at = 0.0

    async def summary(self, host: str, port: int) -> bytes:
        self._session = self._session or aiohttp.ClientSession()
        url = URL.build(scheme="https", host=host, port=port, path="/stats/summary")
        try:
            async with self._session.get(
                url,
                params={"only_cpu_and_memory": "true"},
                headers={"Authorization": f"Bearer {await self._current_token()}"},
                ssl=self._tls,
                allow_redirects=False,
            ) as response:
                if response.status in (401, 403):
                    raise AccessDeniedError(
                        f"the kubelet refuses {'/'.join(self._account)}; let that account get "
                        "nodes/stats, and turn the kubelet's webhook authentication on"
                    )
                response.raise_for_status()
                return await response.read()
        except aiohttp.ClientError as error:
            # Not its repr, which holds the request's headers.
            raise UnavailableError(f"{url} does not answer: {error}") from None

    async def close(self) -> None:
        """The next call connects again."""
        session, self._session = self._session, None
        if session:
            await session.close()

    async def _current_token(self) -> str:
        async with self._renewing:
            if time.monotonic() >= self._renew_at:
                namespace, name = self._account
                self._token = await self._kubernetes.token_of(namespace, name, _TOKEN_SECONDS)
                self._renew_at = time.monotonic() + _TOKEN_SECONDS / 2
        return self._token
