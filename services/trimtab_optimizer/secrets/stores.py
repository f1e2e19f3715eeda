"""Where each experiment's `Secrets` are stored: in a folder, or in the cluster's Secrets."""

import asyncio
import base64
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from trimtab_core.access.credentials import private_folder
from trimtab_core.errors import UnavailableError
from trimtab_optimizer.secrets.marks import Secrets
from trimtab_protos.trimtab.optimizer.v1 import Caller
from trimtab_runtime.kubernetes import Kind, Kubernetes

_SECRET = Kind("v1", "Secret", "secrets")


class SecretStore(Protocol):
    """Keys are the uids of experiments."""

    async def put(self, uid: str, secrets: Secrets) -> None: ...

    async def get(self, uid: str) -> Secrets | None: ...

    async def delete(self, uid: str) -> None: ...


class FolderSecretStore:
    """One file for each experiment, which only the service's user can read."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    async def put(self, uid: str, secrets: Secrets) -> None:
        with self._reporting_faults():
            await asyncio.to_thread(self._write, uid, _packed(secrets))

    async def get(self, uid: str) -> Secrets | None:
        with self._reporting_faults(), suppress(FileNotFoundError):
            return _unpacked(await asyncio.to_thread((self._folder / uid).read_bytes))
        return None

    async def delete(self, uid: str) -> None:
        with self._reporting_faults():
            await asyncio.to_thread((self._folder / uid).unlink, missing_ok=True)

    def _write(self, uid: str, data: bytes) -> None:
        """The file must reach the disk before the experiment that needs it is stored."""
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=private_folder(self._folder), delete=False) as draft:
            try:
                draft.write(data)
                draft.flush()
                os.fsync(draft.fileno())
                Path(draft.name).replace(self._folder / uid)
            finally:
                Path(draft.name).unlink(missing_ok=True)
        folder = os.open(self._folder, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    @contextmanager
    def _reporting_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UnavailableError(
                f"TRIMTAB_PRIVATE_DIR: cannot use {self._folder} ({error.strerror}); "
                "it must be a folder of the service's own user"
            ) from error


class ClusterSecretStore:
    """One Secret for each experiment, since replicas in pods share no folder."""

    def __init__(self, kubernetes: Kubernetes, namespace: str) -> None:
        self._kubernetes = kubernetes
        self._namespace = namespace

    async def put(self, uid: str, secrets: Secrets) -> None:
        secret = {
            "apiVersion": _SECRET.api_version,
            "kind": _SECRET.name,
            "metadata": {"name": _name(uid), "namespace": self._namespace},
            "data": {"private": base64.b64encode(_packed(secrets)).decode()},
        }
        await self._kubernetes.apply(_SECRET, secret)

    async def get(self, uid: str) -> Secrets | None:
        secret = await self._kubernetes.get(_SECRET, self._namespace, _name(uid))
        return _unpacked(base64.b64decode(secret["data"]["private"])) if secret else None

    async def delete(self, uid: str) -> None:
        await self._kubernetes.delete(_SECRET, self._namespace, _name(uid))


def _name(uid: str) -> str:
    return f"trimtab-private-{uid}"


def _packed(secrets: Secrets) -> bytes:
    caller = base64.b64encode(bytes(secrets.caller)).decode()
    return json.dumps({"caller": caller, "secrets": secrets.by_mark}).encode()


def _unpacked(data: bytes) -> Secrets | None:
    """None for damaged data, which is as good as lost and has the same cure."""
    try:
        stored = json.loads(data)
        return Secrets(Caller.parse(base64.b64decode(stored["caller"])), stored["secrets"])
    except (ValueError, KeyError):
        return None
