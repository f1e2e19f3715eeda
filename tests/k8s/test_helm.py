"""The optimizer's use of Helm, from this machine, since the image has none."""

import base64
import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.deployed import output_of
from trimtab.errors import AlreadyExistsError, WrongStateError
from trimtab_optimizer.controller import helm

pytestmark = pytest.mark.skipif(
    not (shutil.which("helm") or os.environ.get("CI")), reason="needs helm"
)

PASSWORD = "pa55 word"
TEMPLATE = """
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
data:
  size: {{ .Values.size | quote }}
"""


class Repository(SimpleHTTPRequestHandler):
    def do_GET(self):
        login = base64.b64encode(f"me:{PASSWORD}".encode()).decode()
        if self.headers["Authorization"] == f"Basic {login}":
            super().do_GET()
        else:
            self.send_error(401)


@pytest.fixture
def repository(tmp_path):
    (tmp_path / "widget/templates").mkdir(parents=True)
    (tmp_path / "widget/Chart.yaml").write_text("{apiVersion: v2, name: widget, version: 1.0.0}")
    (tmp_path / "widget/templates/map.yaml").write_text(TEMPLATE)
    output_of("helm", "package", tmp_path / "widget", "--destination", tmp_path)
    output_of("helm", "repo", "index", tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Repository, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


async def test_a_chart_is_installed_upgraded_and_uninstalled(kubectl, repository):
    def chart(size):
        fields = {"entity": "widget", "url": repository, "user": "me"}
        return helm.read_chart(fields | {"valuesYaml": f"size: {size}"}, kubectl.namespace)

    with pytest.raises(WrongStateError, match="401") as refusal:
        await helm.install(chart(1), "wrong one", "team/widget")
    assert "wrong one" not in str(refusal.value)
    for size in (1, 2):
        await helm.check_free(chart(size), "team/widget")
        await helm.install(chart(size), PASSWORD, "team/widget")
        assert kubectl.get("configmap", "widget-release")["data"] == {"size": str(size)}
    with pytest.raises(AlreadyExistsError, match="installed by someone else"):
        await helm.check_free(chart(3), "other/widget")
    await helm.uninstall(kubectl.namespace, "widget-release")
    assert kubectl.get("configmap", "widget-release") is None
