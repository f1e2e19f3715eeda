"""Keeps the folder of secrets as one Kubernetes Secret, with a key for each file."""

import base64
import tempfile
from collections.abc import Mapping
from pathlib import Path

from trimtab_core.errors import NotFoundError
from trimtab_core.home import Home
from trimtab_runtime.kubernetes import Kind, Kubernetes
from trimtab_setup.secret_files import make_secrets
from trimtab_setup.webhook_certificate import CERTIFICATE, ensure_certificate

_SECRET = Kind("v1", "Secret", "secrets")
_WEBHOOKS = Kind(
    "admissionregistration.k8s.io/v1",
    "MutatingWebhookConfiguration",
    "mutatingwebhookconfigurations",
    namespaced=False,
)


async def fill_secret(namespace: str, name: str, webhook: str = "") -> None:
    """The manifests bring the Secret empty, so this needs no right to create one."""
    kubernetes = Kubernetes("trimtab-setup")
    try:
        secret = await kubernetes.get(_SECRET, namespace, name)
        if secret is None:
            raise NotFoundError(f"there is no Secret {namespace}/{name}; apply the manifests again")
        data = _completed(secret.get("data") or {}, namespace)
        change = {
            # Of two runs at once, the second fails rather than replace secrets already in use.
            "metadata": {"resourceVersion": secret["metadata"]["resourceVersion"]},
            "data": data,
        }
        await kubernetes.patch(_SECRET, namespace, name, change)
        if webhook:
            await _trust(kubernetes, webhook, data[CERTIFICATE])
    finally:
        await kubernetes.close()


async def _trust(kubernetes: Kubernetes, name: str, certificate: str) -> None:
    found = await kubernetes.get(_WEBHOOKS, "", name)
    if found is None:
        raise NotFoundError(f"there is no {_WEBHOOKS.name} {name}; apply the manifests again")
    for each in found["webhooks"]:
        each["clientConfig"]["caBundle"] = certificate
    await kubernetes.replace(_WEBHOOKS, found)


def _completed(data: Mapping[str, str], namespace: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        home = Home(Path(folder))
        home.secrets.mkdir()
        for key, value in data.items():
            (home.secrets / key).write_bytes(base64.b64decode(value))
        make_secrets(home, f"nats.{namespace}")
        ensure_certificate(home.secrets, f"trimtab-webhook.{namespace}.svc")
        return {
            file.name: base64.b64encode(file.read_bytes()).decode()
            for file in home.secrets.iterdir()
        }
