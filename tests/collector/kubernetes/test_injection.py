"""What the webhook adds to a pod, and when it adds nothing. tests/k8s runs such pods."""

import base64
import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from tests.support import ROOT
from trimtab_collector.kubernetes.injection import REFUSAL, Source, patch_for
from trimtab_collector.kubernetes.inventory import Inventory
from trimtab_collector.kubernetes.objects import read_controller
from trimtab_collector.kubernetes.webhook import Webhook
from trimtab_setup.webhook_certificate import ensure_certificate

SOURCE = Source("trimtab:dev", "trimtab.trimtab-system", architecture="amd64")
TRAINER = {"name": "train", "image": "theirs", "command": ["python"], "args": ["train.py"]}


def pod(*containers, metadata=None, **spec):
    spec = {"containers": list(containers or [TRAINER]), **spec}
    return {"metadata": {"name": "p", **(metadata or {})}, "spec": spec}


def added(patch):
    return {step["path"].rpartition("/")[2]: step["value"] for step in patch}


def test_only_the_container_that_works_changes_and_the_pod_asks_for_no_more():
    limits = {"cpu": "4", "memory": "8Gi"}
    trainer = TRAINER | {"resources": {"limits": limits | {"nvidia.com/gpu": "1"}}}
    trainer["env"] = [{"name": "TRIMTAB_HOST", "value": "elsewhere"}]
    proxy, fetch = {"name": "proxy", "command": ["envoy"]}, {"name": "fetch"}
    asked = pod(proxy, trainer, initContainers=[fetch], securityContext={"runAsUser": 0})
    spec = added(patch_for(asked, "true", "team/job", SOURCE))
    (ours, theirs), (unchanged, changed) = spec["initContainers"], spec["containers"]
    assert (theirs, unchanged, ours["resources"]) == (fetch, proxy, {"limits": limits})
    assert ours["securityContext"]["runAsUser"] != 0
    assert (changed["command"][1:], changed["args"]) == (["python"], ["train.py"])
    assert [v["value"] for v in changed["env"] if v["name"] == "TRIMTAB_HOST"] == ["elsewhere"]
    assert patch_for({**asked, "spec": spec}, "true", "team/job", SOURCE) == []
    assert patch_for(asked, "false", "team/job", SOURCE) == []


@pytest.mark.parametrize(
    ("asked", "wanted", "reason"),
    [
        (pod(), "yes please", "some of the containers train"),
        (pod(os={"name": "windows"}), "true", "only on Linux"),
        (pod(nodeSelector={"kubernetes.io/arch": "arm64"}), "true", "TRIMTAB_INJECT_IMAGE"),
        (pod(TRAINER | {"resources": {"limits": {"memory": "1e8"}}}), "true", "256Mi"),
        (pod(resources={"limits": {"memory": "100Mi"}}), "train", "256Mi"),
        (pod(TRAINER | {"command": ["/sbin/init"]}), "true", "init is left"),
        (pod(TRAINER | {"command": ["trimtab", "run"]}), "true", "trimtab is left"),
        (pod({"name": "a", "image": "b"}, shareProcessNamespace=True), "true", "give its command"),
    ],
)
def test_a_pod_that_it_could_harm_is_only_told_why_not(asked, wanted, reason):
    ((part, annotations),) = added(patch_for(asked, wanted, "team/job", SOURCE)).items()
    assert (part, reason in annotations[REFUSAL]) == ("annotations", True)


def test_a_pod_that_could_not_pull_the_image_does_not_get_it():
    source = replace(SOURCE, pull_secrets=["registry"])
    assert list(added(patch_for(pod(), "true", "team/job", source))) == ["annotations"]
    able = pod(imagePullSecrets=[{"name": "registry"}])
    assert "initContainers" in added(patch_for(able, "true", "team/job", source))


async def test_the_webhook_follows_the_nearest_annotation_and_admits_whatever_it_cannot_read():
    kind = {"apiVersion": "batch/v1", "kind": "Job"}
    metadata = {"namespace": "team", "name": "job", "uid": "j"}
    metadata |= {"creationTimestamp": "2030-01-01T00:00:00Z"}
    job = {**kind, "metadata": {**metadata, "annotations": {"trimtab/inject": "true"}}}
    inventory, app = Inventory(None), web.Application()
    inventory.controllers.views = {"j": read_controller(job)}
    app.router.add_post("/", Webhook(inventory, SOURCE).review)
    owned = {"ownerReferences": [{**kind, "name": "job", "uid": "j"}]}

    async def patch_of(found, namespace="team"):
        asked = {"request": {"uid": "u", "namespace": namespace, "object": found}}
        response = (await (await http.post("/", json=asked)).json())["response"]
        assert (response["uid"], response["allowed"]) == ("u", True)
        return base64.b64decode(response.get("patch", "")).decode()

    async with TestClient(TestServer(app)) as http:
        assert '"team/job"' in await patch_of(pod(metadata=owned))
        assert "team/job" not in await patch_of(pod(metadata=owned), "another")
        assert not await patch_of(pod(metadata=owned | {"annotations": {"trimtab/inject": "no"}}))
        assert not await patch_of({"metadata": owned, "spec": 7})
        assert (await http.post("/", data=b"[]")).status == 400


def test_a_python_that_is_not_the_job_sees_the_images_own_path(tmp_path):
    (tmp_path / "saved").write_text(f"{tmp_path}:/second")
    (tmp_path / "sitecustomize.py").write_text("NAME = 'theirs'")
    variables = {
        "PYTHONPATH": f"/first:{ROOT / 'services/trimtab_setup/in_pod/boot'}",
        "TRIMTAB_SAVED_PYTHONPATH": str(tmp_path / "saved"),
    }
    show = "json.dumps([os.environ['PYTHONPATH'], sys.path[1:4], sitecustomize.NAME])"
    command = [sys.executable, "-c", f"import json, os, sys, sitecustomize; print({show})"]
    seen = json.loads(subprocess.check_output(command, env=os.environ | variables))
    folders = ["/first", str(tmp_path), "/second"]
    assert seen == [":".join(folders), folders, "theirs"]


def test_the_certificate_is_kept_unless_it_is_for_another_host(tmp_path):
    made = []
    for host in ("a.svc", "a.svc", "b.svc"):
        ensure_certificate(tmp_path, host)
        made.append((tmp_path / "webhook.crt").read_text())
    assert made[0] == made[1] != made[2]
