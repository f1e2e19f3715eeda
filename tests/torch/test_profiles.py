"""Findings from the files that torch.profiler really writes."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.stack import free_port
from trimtab_analysis import analyse, read_trace


def test_the_rank_that_the_others_wait_for_is_named_with_its_cause(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    script = Path(__file__).with_name("profiled.py")
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run([*torchrun, *address, script, tmp_path], env=environment, check=True)
    for cause in ("slow_rank", "data_loader"):
        found = analyse(read_trace([tmp_path / cause]))
        assert (found.findings[0].cause, found.findings[0].ranks) == (cause, [1])
        victim, culprit = found.splits
        assert victim.waiting > max(victim.compute, culprit.waiting)
