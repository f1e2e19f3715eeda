"""A real Prometheus, on the shipped configuration, with made-up cAdvisor and DCGM exporters."""

import asyncio
import json
import re
import shutil
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.error import URLError
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest
import yaml

from tests.support import ROOT
from tests.support.attribution import STATE, Scheduler, fetch
from tests.support.stack import TRIMTAB, Stack, free_port
from tests.support.tools import require_tool
from tests.support.waiting import wait_for
from trimtab_core.rpc.discovery import SERVICES
from trimtab_protos.trimtab.collector import v1 as api

pytestmark = pytest.mark.server

SHIPPED = ROOT / "prometheus"
FIRST, SECOND, STRANGER = "1" * 64, "2" * 64, "3" * 64


def cadvisor():
    """Starts with the past few minutes, a scrape's worth at a time, to fill a rate's window."""
    began = clock = time.time() - 120
    while True:
        clock = min(clock + 15, time.time())
        containers = (
            (f"/docker/{FIRST}", 2, 100),
            (f"/system.slice/docker-{SECOND}.scope", 1, 50),
            (f"/docker/{STRANGER}", 7, 999),
            ("/", 16, 9999),
        )
        at = round(clock * 1000)
        yield "".join(
            f'container_cpu_usage_seconds_total{{id="{path}"}} {cores * (clock - began)} {at}\n'
            f'container_memory_usage_bytes{{id="{path}"}} {memory}\n'
            for path, cores, memory in containers
        )


def dcgm():
    while True:
        yield "".join(
            f'DCGM_FI_DEV_{name}{{UUID="{gpu}"}} {value}\n'
            for gpu, busy in (("GPU-a", 80), ("GPU-b", 60), ("GPU-c", 90))
            for name, value in (("GPU_UTIL", busy), ("MEM_COPY_UTIL", busy / 2), ("FB_USED", 1))
        )


@contextmanager
def exporter(pages):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.tokens.add(self.headers["Authorization"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(next(pages).encode())

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.tokens = set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def configure(stack, folder):
    """Only the addresses, the token's path and the intervals differ from what is shipped."""
    shutil.copytree(SHIPPED, folder)
    text = (folder / "prometheus.yml").read_text()
    for service in SERVICES:
        text = text.replace(
            f"{service.name}:{service.http_port}", stack.address(service.name, "http")
        )
    text = text.replace("trimtab-console:9091", stack.address("trimtab-console", "http"))
    config = yaml.safe_load(text.replace("/run/secrets/trimtab", str(stack.home / "secrets")))
    config["global"] = {"scrape_interval": "2s", "evaluation_interval": "2s"}
    for job in config["scrape_configs"]:
        for static in job.get("static_configs", ()):
            assert all(target.startswith("127.0.0.1:") for target in static["targets"])
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    return folder / "prometheus.yml"


async def schedule(stack, node):
    def container(allocation, name, runtime_id, gpu):
        return api.AllocationResources(allocation, name, runtime_id, [api.Device("cuda", gpu)])

    with Scheduler(stack) as scheduler:
        await scheduler.add_node(node)
        await scheduler.associate_job_experiment(api.JobExperiment("j", "7", ["red", "blue"]))
        await scheduler.associate_allocation_task(api.AllocationTask("t.1", "t", "Trial 3", "j"))
        await scheduler.add_allocation_resources(container("t.1", "c1", FIRST, "GPU-a"))
        await scheduler.add_allocation_resources(container("t.1", "c2", SECOND, "GPU-b"))
        for task in ("u", "v"):
            await scheduler.associate_allocation_task(api.AllocationTask(task, task, task, task))
            await scheduler.add_allocation_resources(container(task, task, "", "GPU-c"))


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """A stack of its own, so that Prometheus discovers nothing but these exporters."""
    program, folder = require_tool("prometheus"), tmp_path_factory.mktemp("prometheus")
    with Stack(folder / "home") as stack, exporter(cadvisor()) as cpus, exporter(dcgm()) as gpus:
        node = api.Node("node-1", ["127.0.0.1"], ["pool"], None, gpus.server_port, cpus.server_port)
        asyncio.run(schedule(stack, node))
        stack.prometheus, stack.exporters = f"127.0.0.1:{free_port()}", (cpus, gpus)
        flags = [
            f"--config.file={configure(stack, folder / 'config')}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address={stack.prometheus}",
        ]
        job = ("run", "--name", "team/train", "--memory", "1Gi", "--", "cat")
        with stack.spawn(program, *flags), stack.spawn(TRIMTAB, *job):
            wait_for(lambda: query(stack, "trimtab_job_memory_bytes"), ignoring=URLError)
            yield stack


def query(stack, expression, by="job"):
    url = f"http://{stack.prometheus}/api/v1/query?{urlencode({'query': expression})}"
    with urlopen(url) as response:
        result = json.load(response)["data"]["result"]
    return {each["metric"].get(by): round(float(each["value"][1]), 2) for each in result}


def test_the_rules_give_the_same_use_by_task_by_experiment_and_by_label(watched):
    expected = {"cpu_cores:sum": 3, "memory_bytes:sum": 150, "gpu_busy_percent:avg": 70}
    for measure, value in expected.items():
        by_label = dict.fromkeys(("red", "blue"), value)
        wait_for(lambda m=measure, e=by_label: query(watched, f"label:{m}", "label") == e)
        assert query(watched, f"task:{measure}", "task_id")["t"] == value
        assert query(watched, f"experiment:{measure}", "experiment_id") == {"7": value}
    assert query(watched, "task:gpu_memory_traffic_percent:avg", "task_id")["t"] == 35
    assert query(
        watched, 'sum by (det_agent_id) (up{det_resource_pool="pool"})', "det_agent_id"
    ) == {"node-1": 2}
    assert [server.tokens for server in watched.exporters] == [{None}, {None}]


def test_every_process_is_scraped(watched):
    wait_for(lambda: query(watched, 'sum by (job) (up{job="trimtab"})') == {"trimtab": 5})


def test_a_shared_gpu_counts_once(watched):
    shares = {"t": 1.4, "u": 0.45, "v": 0.45}
    wait_for(lambda: query(watched, "task:gpus_busy:sum", "task_id") == shares)
    assert query(watched, "sum(task:gpus:sum)") == {None: 3}
    assert query(watched, "sum(task:gpu_memory_bytes:sum)") == {None: 3 * 2**20}


def test_the_dashboard_shows_series_that_exist(watched):
    panels = json.loads((SHIPPED / "grafana-dashboard.json").read_text())["panels"]
    declared = fetch(watched, "/metrics")
    for target in (target for panel in panels for target in panel.get("targets", ())):
        expression = target["expr"].replace("$namespace", ".*")
        if ":" in expression:
            wait_for(lambda expression=expression: query(watched, expression))
        else:
            query(watched, expression)
            for name in re.findall(r"trimtab_\w+", expression):
                assert f"# TYPE {name} gauge" in declared or name == "trimtab_job_slowdown"


def test_promtool_accepts_the_configuration_the_rules_and_the_metrics(watched, tmp_path):
    def promtool(*words, text=None):
        command = [require_tool("promtool"), *words]
        done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr

    promtool("check", "config", configure(watched, tmp_path / "config"))
    promtool("test", "rules", Path(__file__).with_name("alerts.yml"))
    for path in (STATE, "/debug/prom/metrics"):
        promtool("check", "metrics", text=fetch(watched, path))
    for service in SERVICES:
        page = fetch(watched, "/metrics", address=watched.address(service.name, "http"))
        promtool("check", "metrics", text=page)
