import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import psutil
import pytest

from tests.support import ROOT
from tests.support.waiting import wait_for
from trimtab_cli.local.ports import PortChoice, Ports

pytestmark = pytest.mark.server
COMMAND = [sys.executable, ROOT / "examples/model_server/server.py"]


def ask(port, text, method="POST", path="/predict"):
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, path, text)
        return json.load(connection.getresponse())


@contextmanager
def model_server(**variables):
    ports = Ports(PortChoice.FREE)
    port = ports.reserve(0, "the model server")
    env = {**os.environ, "TRIMTAB_PORT": str(port), "LISTEN_HOST": "127.0.0.1", **variables}
    with closing(ports), subprocess.Popen(COMMAND, env=env) as process:
        try:
            wait_for(lambda: ask(port, None, "GET", "/healthz"), ignoring=OSError)
            yield port, psutil.Process(process.pid)
        finally:
            process.terminate()
    assert process.returncode == 0


def test_settings_change_the_memory_and_not_the_answers():
    texts = [f"text number {n} of {n * n}" for n in range(24)]
    labels, memory = [], []
    for threads, batch_size in (("1", "1"), ("3", "5")):
        with (
            model_server(THREADS=threads, BATCH_SIZE=batch_size) as (port, process),
            ThreadPoolExecutor(len(texts)) as clients,
        ):
            labels.append([r["label"] for r in clients.map(ask, [port] * len(texts), texts)])
            memory.append(process.memory_info().rss)
    assert labels[0] == labels[1]
    assert len(set(labels[0])) > 1
    assert memory[1] - memory[0] > 60 * 2**20


def test_trimtab_load_measures_it(load):
    with model_server(MODEL="medium") as (port, _):
        result = load(
            "--duration", "3s", "--limit", "2s", "--json", ServiceName=f"127.0.0.1:{port}"
        )
    assert result["metrics"]["requests"] > 0
    assert result["metrics"]["errors"] == 0


@pytest.mark.parametrize(("variable", "value"), [("MODEL", "huge"), ("BATCH_SIZE", "0")])
def test_a_bad_setting_is_named(variable, value):
    env = {**os.environ, variable: value}
    done = subprocess.run(COMMAND, env=env, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.partition(":")[0]) == (2, variable)
