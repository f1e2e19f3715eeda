"""The admission webhook, which gives annotated pods the launcher. It never refuses a pod."""

import asyncio
import base64
import json
import logging
import os
import platform
import socket
import ssl
import time
from pathlib import Path
from typing import Any

from aiohttp import web

from trimtab_collector.kubernetes import injection, objects
from trimtab_collector.kubernetes.inventory import Inventory
from trimtab_collector.kubernetes.statuses import Object
from trimtab_collector.settings import CollectorSettings
from trimtab_core.errors import UnavailableError
from trimtab_runtime.kubernetes import POD, Kubernetes

log = logging.getLogger(__name__)

# A job's first pod may come here before our watch has shown the job.
_WAIT_FOR_OWNER_SECONDS = 1.5
_POLL_SECONDS = 0.02
_RELOAD_SECONDS = 60
# The largest object that Kubernetes stores, with room for the request around it.
_MAX_REQUEST_BYTES = 4 * 2**20
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


class Webhook:
    def __init__(self, inventory: Inventory, source: injection.Source) -> None:
        self._inventory, self._source = inventory, source

    async def review(self, request: web.Request) -> web.Response:
        try:
            asked = (await request.json())["request"]
            response = {"uid": str(asked["uid"]), "allowed": True}
        except (ValueError, LookupError, TypeError):
            raise web.HTTPBadRequest(text="the body must be an AdmissionReview\n") from None
        try:
            if patch := await self._patch(asked["namespace"], asked["object"]):
                encoded = base64.b64encode(json.dumps(patch).encode()).decode()
                response |= {"patchType": "JSONPatch", "patch": encoded}
        except Exception as error:  # The pod then starts as it would have without us.
            log.warning(
                "a pod in %r starts without the launcher: %r", asked.get("namespace"), error
            )
        kind = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
        return web.json_response({**kind, "response": response})

    async def _patch(self, namespace: str, pod: Object) -> list[dict[str, Any]]:
        inventory, owned = self._inventory, objects.read_owned(pod)
        give_up_at = time.monotonic() + _WAIT_FOR_OWNER_SECONDS
        while inventory.ownership(owned).is_pending and time.monotonic() < give_up_at:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        controller = inventory.ownership(owned).controller
        # The annotation that is nearest to the pod holds.
        wanted = next((each.inject for each in inventory.ancestry(owned) if each.inject), "")
        is_its_own = controller and controller.reference.namespace == namespace
        job = controller.job if controller and is_its_own else objects.job_of(pod, namespace)
        return injection.patch_for(pod, wanted, job, self._source)


async def serve(
    kubernetes: Kubernetes, inventory: Inventory, settings: CollectorSettings, folder: Path
) -> None:
    """`folder` has the certificate that `trimtab-setup` made, and may later have its successor."""
    app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
    app.router.add_post("/inject", Webhook(inventory, await _source(kubernetes, settings)).review)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    files = folder / "webhook.crt", folder / "webhook.key"
    context.load_cert_chain(*files)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1, auto_decompress=False)
    await runner.setup()
    try:
        host, port = settings.listen_host, settings.webhook_port
        await web.TCPSite(runner, host, port, ssl_context=context).start()
        while True:
            await asyncio.sleep(_RELOAD_SECONDS)
            context.load_cert_chain(*files)
    finally:
        await runner.cleanup()


async def _source(kubernetes: Kubernetes, settings: CollectorSettings) -> injection.Source:
    namespace = os.environ.get("POD_NAMESPACE", "trimtab-system")
    host, trusted = f"trimtab.{namespace}", settings.tls_ca_file or settings.tls_cert_file
    # A certificate's file may hold its key too, which must not reach a pod.
    blocks = trusted.read_text().split("-----BEGIN ") if trusted else []
    authority = "".join(f"-----BEGIN {each}" for each in blocks if each.startswith("CERTIFICATE-"))
    if settings.inject_image:
        return injection.Source(settings.inject_image, host, authority)
    own = await kubernetes.find(POD, namespace, fields=f"metadata.name={socket.gethostname()}")
    if not own:
        raise UnavailableError("the collector cannot find its own pod; set TRIMTAB_INJECT_IMAGE")
    spec, machine = own[0]["spec"], platform.machine()
    return injection.Source(
        next(each["image"] for each in spec["containers"] if each["name"] == "main"),
        host,
        authority,
        [each["name"] for each in spec.get("imagePullSecrets", ())],
        _ARCHITECTURES.get(machine, machine),
    )
