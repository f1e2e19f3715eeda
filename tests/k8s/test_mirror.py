"""The runtime's watches, against the real API server."""

import asyncio
import logging
from contextlib import aclosing

import pytest

from tests.k8s.optimizer.manifests import resource
from tests.support.cluster import minimal_crd
from tests.support.waiting import eventually
from trimtab.errors import (
    AlreadyExistsError,
    InvalidInputError,
    NotFoundError,
    UnavailableError,
    WrongStateError,
)
from trimtab_runtime.kubernetes import CONFIG_MAP, ExpiredError, Kind, Kubernetes, Mirror
from trimtab_runtime.tasks import Tasks

CRD = Kind(
    "apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions", False
)


@pytest.fixture
async def kubernetes():
    api = Kubernetes("test")
    yield api
    await api.close()


async def to_its_end(events):
    async for _ in events:
        pass


async def test_a_mirror_waits_for_its_kind_and_outlives_410_gone(kubectl, kubernetes, caplog):
    caplog.set_level(logging.INFO)
    kind = Kind(f"{kubectl.namespace}.trimtab.test/v1", "Gadget", "gadgets")
    crd = minimal_crd(kind.api_version, kind.name)
    heard, listening, tasks = [], asyncio.Event(), Tasks()

    async def on_change(old, new):
        heard.append(
            ((new or old)["metadata"]["name"], *(x and x["spec"]["n"] for x in (old, new)))
        )
        await listening.wait()

    async def create(name, number):
        body = resource(kind.api_version, kind.name, name, {"n": number})
        body["metadata"]["namespace"] = kubectl.namespace
        return await kubernetes.create(kind, body)

    async def has_heard(*changes):
        return set(changes) <= set(heard)

    async def has_expired(version):
        try:
            async with (
                asyncio.timeout(1),
                aclosing(kubernetes.watch(kind, after=version)) as events,
            ):
                await anext(events, None)
        except ExpiredError:
            return True
        return False

    mirror = Mirror(kubernetes, kind, on_change)
    tasks.supervise("mirror", mirror.run)
    try:
        await mirror.synced.wait()
        listening.set()
        await kubernetes.create(CRD, crd)
        first = await eventually(
            lambda: create("a", 1), ignoring=(NotFoundError, InvalidInputError)
        )
        await create("b", 1)
        await eventually(lambda: has_heard(("a", None, 1), ("b", None, 1)))
        listening.clear()
        await create("c", 1)
        await eventually(lambda: has_heard(("c", None, 1)))
        # The server forgets a kind's history, and ends its watches, when the CRD is changed.
        stale = mirror.objects[kubectl.namespace, "c"]["metadata"]["resourceVersion"]
        events = kubernetes.watch(kind, after=first["metadata"]["resourceVersion"])
        await anext(events)
        watcher = asyncio.create_task(to_its_end(events))
        renamed = {"spec": {"names": {"categories": ["changed"]}}}
        await kubernetes.patch(CRD, "", crd["metadata"]["name"], renamed)
        await asyncio.wait([watcher])
        await eventually(lambda: has_expired(stale), ignoring=(TimeoutError, UnavailableError))
        for name in "ab":
            await kubernetes.delete(kind, kubectl.namespace, name)
        await create("b", 2)
        listening.set()
        await eventually(lambda: has_heard(("a", 1, None), ("b", 1, None), ("b", None, 2)))

        async def has_listed_again():
            return "the watch of gadgets has expired" in caplog.text

        await eventually(has_listed_again)
        await create("d", 1)
        await eventually(lambda: has_heard(("d", None, 1)))
        assert len(heard) == 7
    finally:
        await tasks.close()
        await kubernetes.delete(CRD, "", crd["metadata"]["name"])


async def test_refusals_become_our_errors(kubectl, kubernetes):
    namespace = kubectl.namespace
    first = await kubernetes.create(CONFIG_MAP, {"metadata": {"name": "a", "namespace": namespace}})
    with pytest.raises(AlreadyExistsError):
        await kubernetes.create(CONFIG_MAP, {"metadata": {"name": "a", "namespace": namespace}})
    with pytest.raises(InvalidInputError, match=r"metadata\.name"):
        await kubernetes.create(CONFIG_MAP, {"metadata": {"name": "A_", "namespace": namespace}})
    await kubernetes.patch(CONFIG_MAP, namespace, "a", {"data": {"k": "v"}})
    with pytest.raises(WrongStateError):
        await kubernetes.replace(CONFIG_MAP, first)
    for name in ("", "..", "a/b"):
        with pytest.raises(InvalidInputError):
            await kubernetes.delete(CONFIG_MAP, namespace, name)
    assert not await kubernetes.delete(CONFIG_MAP, namespace, "a", uid="another")
    assert await kubernetes.delete(CONFIG_MAP, namespace, "a", uid=first["metadata"]["uid"])
    assert await kubernetes.get(CONFIG_MAP, namespace, "a") is None
