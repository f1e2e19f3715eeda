"""Credentials from a kubeconfig, against a stand-in for the API. tests/k8s has a real cluster."""

import json

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from trimtab.errors import UnavailableError
from trimtab_runtime.kubernetes import POD, Kubernetes


async def test_the_kubeconfig_is_read_again_after_a_refusal(tmp_path, monkeypatch):
    asked = []

    async def answer(request):
        asked.append((request.path, token := request.headers["Authorization"]))
        return web.json_response({"kind": "Pod"}, status=200 if token == "Bearer new" else 401)

    def write_config(token):
        config = {
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "clusters": [{"name": "a", "cluster": {"server": str(server.make_url("/"))}}],
            "users": [{"name": "a", "user": {"token": token}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))

    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    kubernetes = Kubernetes("test")
    async with RawTestServer(answer) as server:
        write_config("old")
        with pytest.raises(UnavailableError, match="refused the credentials"):
            await kubernetes.get(POD, "team", "pod")
        write_config("new\n")
        assert await kubernetes.get(POD, "team", "pod") == {"kind": "Pod"}
        await kubernetes.close()
    path = "/api/v1/namespaces/team/pods/pod"
    assert asked == [(path, "Bearer old"), (path, "Bearer new")]
