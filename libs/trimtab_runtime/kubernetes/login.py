"""Finds a cluster's address and credentials as kubectl would. Only this module imports kr8s."""

import ssl
from collections.abc import Mapping
from dataclasses import dataclass

from trimtab_core.errors import UnavailableError


@dataclass(frozen=True, repr=False)
class Login:
    server: str
    headers: Mapping[str, str]
    tls: ssl.SSLContext | bool
    server_name: str | None
    proxy: str | None


async def find_login() -> Login:
    from kr8s.asyncio import Api  # It is slow to import, and most services never need it.

    try:
        # The factory, `kr8s.asyncio.api`, would also call the cluster, with no timeout and through
        # any proxy that the environment names.
        found = Api(bypass_factory=True).auth
        await found.reauthenticate()
        tls = await found.ssl_context()  # type: ignore[no-untyped-call]
    except Exception as error:
        raise UnavailableError(
            f"there are no credentials for Kubernetes ({type(error).__name__}); set KUBECONFIG, "
            "mount the pod's service account token, or unset TRIMTAB_KUBERNETES"
        ) from error
    headers = {"Authorization": f"Bearer {found.token.strip()}"} if found.token else {}
    return Login(found.server.rstrip("/"), headers, tls, found.tls_server_name, found.proxy)
