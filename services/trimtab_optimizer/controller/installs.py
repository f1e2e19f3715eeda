"""Installs the operator that a BenchmarkOperator describes, and takes it away again."""

import asyncio
import base64
import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict

import aiohttp
from yarl import URL

from trimtab_core import errors
from trimtab_manifests.cpe.operators import without_password
from trimtab_optimizer.controller import helm
from trimtab_optimizer.controller.sources import check_source, read_objects
from trimtab_protos.trimtab.optimizer.v1 import Operator
from trimtab_runtime.kubernetes import NAMESPACE, Kind, Kubernetes, Object
from trimtab_runtime.store import Document, Store

_SECRET = Kind("v1", "Secret", "secrets")
_INSTALLED_FOR = "trimtab/installed-for"
# Deleting one of these would take users' objects with it.
_KEPT_KINDS = ("Namespace", "CustomResourceDefinition")
_MAX_FILE_BYTES = 16 * 2**20
_MOST_REDIRECTS = 5
_FETCH_SECONDS = 60


class Installer:
    """What is about to be made is written down first, so that a crash leaves nothing unknown."""

    def __init__(
        self,
        store: Store,
        kubernetes: Kubernetes,
        trusted_namespaces: Sequence[str],
        sources: Sequence[str],
    ) -> None:
        self._installs = store.collection("installs")
        self._kubernetes = kubernetes
        self._trusted_namespaces = trusted_namespaces
        self._sources = sources

    async def names(self) -> list[str]:
        return [each["_id"] for each in await self._installs.find({}, fields={"_id": 1})]

    async def install(self, operator: Operator) -> bool:
        """Replace what the operator's last version installed. False if it asks for nothing."""
        if operator.install == "none" and not operator.crd_urls:
            await self.uninstall(operator.name)
            return False
        public = json.loads(without_password(operator).manifest)["spec"]
        digest = hashlib.sha256(json.dumps(public, sort_keys=True).encode()).hexdigest()
        earlier = await self._installs.find_one({"_id": operator.name}) or {}
        if earlier.get("digest") == digest:
            return True
        deployment = json.loads(operator.manifest)["spec"]["deploySpec"]
        namespace = deployment.get("namespace") or operator.name.partition("/")[0]
        chart = helm.read_chart(deployment["helm"], namespace) if "helm" in deployment else None
        file_urls = [*operator.crd_urls, *([] if chart else operator.yaml_urls)]
        self._check(operator, [*file_urls, *([chart.url] if chart else [])])
        objects = [each for url in file_urls for each in read_objects(await self._fetch(url), url)]
        release = [chart.namespace, chart.release] if chart else None
        if earlier.get("release") not in (None, release):
            await helm.uninstall(*earlier["release"])
            await self._write_down(operator.name, {"$unset": {"release": ""}})
        await self._write_down(operator.name, {"$unset": {"digest": ""}})
        space = {"apiVersion": "v1", "kind": NAMESPACE.name, "metadata": {"name": namespace}}
        made = [await self._put(operator.name, each, namespace) for each in (space, *objects)]
        if chart:
            password = await self._password(operator, deployment["helm"])
            await helm.check_free(chart, operator.name)
            await self._write_down(operator.name, {"$set": {"release": release}})
            await helm.install(chart, password, operator.name)
        await self._remove(operator.name, [e for e in earlier.get("objects", ()) if e not in made])
        await self._write_down(operator.name, {"$set": {"digest": digest, "objects": made}})
        return True

    async def uninstall(self, name: str) -> None:
        if installed := await self._installs.find_one({"_id": name}):
            if "release" in installed:
                await helm.uninstall(*installed["release"])
            await self._remove(name, installed.get("objects", ()))
            await self._installs.delete({"_id": name})

    def _check(self, operator: Operator, urls: Sequence[str]) -> None:
        namespace = operator.name.partition("/")[0]
        if namespace not in self._trusted_namespaces:
            raise errors.AccessDeniedError(
                "an install reaches beyond its namespace; an administrator can install the "
                f"operator, or add {namespace} to TRIMTAB_TRUSTED_NAMESPACES"
            )
        for url in urls:
            check_source(url, self._sources)

    async def _fetch(self, url: str) -> bytes:
        timeout = aiohttp.ClientTimeout(total=_FETCH_SECONDS)
        try:
            async with aiohttp.ClientSession(timeout=timeout, trust_env=True) as session:
                for _ in range(_MOST_REDIRECTS):
                    async with session.get(url, allow_redirects=False) as response:
                        if response.status == 200:
                            return await _body(response, url)
                        if not (300 <= response.status < 400 and "Location" in response.headers):
                            raise errors.NotFoundError(f"{url} gives status {response.status}")
                        url = str(response.url.join(URL(response.headers["Location"])))
                    # A signed download has a query, which says nothing about whose file it is.
                    check_source(url.partition("?")[0], self._sources)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise errors.UnavailableError(
                f"{url} cannot be fetched ({type(error).__name__})"
            ) from None
        raise errors.NotFoundError(f"{url} is redirected too often")

    async def _put(self, name: str, wanted: Object, namespace: str) -> Document:
        """An object that is there already stays as it is, unless we made it."""
        kind = await self._kubernetes.kind(wanted["apiVersion"], wanted["kind"])
        metadata = wanted["metadata"]
        metadata["namespace"] = (metadata.get("namespace") or namespace) if kind.namespaced else ""
        metadata["annotations"] = {**(metadata.get("annotations") or {}), _INSTALLED_FOR: name}
        entry = {"kind": asdict(kind), "namespace": metadata["namespace"], "name": metadata["name"]}
        await self._write_down(name, {"$addToSet": {"objects": entry}})
        found = await self._kubernetes.get(kind, metadata["namespace"], metadata["name"])
        if found is None or _installed_for(found) == name:
            await self._kubernetes.apply(kind, wanted)
        return entry

    async def _remove(self, name: str, entries: Sequence[Document]) -> None:
        """Delete these objects, but hand any that another operator needs over to that one."""
        for entry in reversed(entries):
            kind, key = Kind(**entry["kind"]), (entry["namespace"], entry["name"])
            found = None if kind.name in _KEPT_KINDS else await self._kubernetes.get(kind, *key)
            if not found or _installed_for(found) != name:
                continue
            if heir := await self._installs.find_one({"objects": entry, "_id": {"$ne": name}}):
                change = {"metadata": {"annotations": {_INSTALLED_FOR: heir["_id"]}}}
                await self._kubernetes.patch(kind, *key, change)
            else:
                await self._kubernetes.delete(kind, *key, uid=found["metadata"]["uid"])

    async def _password(self, operator: Operator, chart: Object) -> str:
        if not (name := chart.get("passwordSecret")):
            return str(chart.get("password", ""))
        secret = await self._kubernetes.get(_SECRET, operator.name.partition("/")[0], name) or {}
        if "password" not in secret.get("data", {}):
            raise errors.NotFoundError(
                f"spec.deploySpec.helm.passwordSecret: make a Secret {name} with a key `password`"
            )
        return base64.b64decode(secret["data"]["password"]).decode(errors="replace")

    async def _write_down(self, name: str, change: Document) -> None:
        await self._installs.update({"_id": name}, change, upsert=True)


async def _body(response: aiohttp.ClientResponse, url: str) -> bytes:
    try:
        await response.content.readexactly(_MAX_FILE_BYTES + 1)
    except asyncio.IncompleteReadError as whole:
        return whole.partial
    raise errors.InvalidInputError(f"{url} is over 16 MiB; split it")


def _installed_for(found: Object) -> str:
    return str(found["metadata"].get("annotations", {}).get(_INSTALLED_FOR, ""))
