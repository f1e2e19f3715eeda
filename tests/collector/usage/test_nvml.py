"""NVML through `nvidia-ml-py`, against a stand-in for its library."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.stack import TRIMTAB, Shell
from tests.support.tools import require_tool
from tests.support.waiting import wait_for
from trimtab.errors import NotFoundError

READ = """
import json, sys
from trimtab_core.usage.gpus import read_gpus
print(json.dumps([gpu._asdict() for gpu in read_gpus({7}, sys.argv[1:])]))
"""
TRAIN = """
import os, time, trimtab
with open(os.environ["FAKE_NVML"], "w") as users:
    print(0, os.getpid(), 1000, 20, file=users)
job = trimtab.init()
while True:
    with job.step(), job.forward():
        time.sleep(0.05)
"""


@pytest.fixture
def nvml(tmp_path):
    source = Path(__file__).with_name("fake_nvml.c")
    build = [require_tool("gcc"), "-shared", "-fPIC", "-o", tmp_path / "libnvidia-ml.so.1", source]
    subprocess.run(build, check=True)
    return {"LD_LIBRARY_PATH": str(tmp_path), "FAKE_NVML": str(tmp_path / "users")}


def read(nvml, users, *uuids):
    Path(nvml["FAKE_NVML"]).write_text(users)
    with Shell(**nvml).spawn(sys.executable, "-c", READ, *uuids) as process:
        return json.loads(process.communicate()[0])


@pytest.mark.slow
def test_a_mig_slice_is_read_though_its_whole_gpu_is_denied(nvml):
    (gpu,) = read(nvml, "4 7 500 0\n")
    assert (gpu["uuid"], gpu["memory_bytes"], gpu["busy"]) == ("MIG-4", 500, None)
    assert gpu["capacity_bytes"] > 0


@pytest.mark.slow
def test_the_only_user_of_a_gpu_that_we_have_open_is_us_under_the_hosts_id(nvml):
    assert read(nvml, "0 4242 500 0\n") == []
    assert [gpu["busy"] for gpu in read(nvml, "0 4242 500 0\n", "GPU-0")] == [0.8]
    assert read(nvml, "0 4242 500 0\n0 4243 500 0\n", "GPU-0") == []


@pytest.mark.timeout(400)
def test_a_job_that_starves_its_gpu_is_told_so_with_no_trace(stack, client, name, nvml):
    def findings():
        return [each for each in client.diagnose(name).findings if each.cause == "gpu_idle"]

    command = (TRIMTAB, "run", "--name", name, "--", sys.executable, "-c", TRAIN)
    with stack.spawn(*command, env=nvml | {"FAKE_NVML_PERCENT": "20"}) as process:
        (found,) = wait_for(findings, ignoring=NotFoundError, seconds=300, pause=1)
        process.terminate()
        process.wait()
    assert "idle for 80%" in found.summary
    assert "in the forward pass" in found.evidence[1]
