"""A trial is held to the memory that a cgroup could not reclaim."""

import sys

from tests.optimizer.engine.scripts import grid
from trimtab_optimizer.runners.docker.container import unreclaimable_bytes


def test_a_trial_may_map_a_file_larger_than_its_limit(client, tmp_path):
    (tmp_path / "data").write_bytes(bytes(150 * 2**20))
    program = """import mmap, sys
file = open(sys.argv[1]); data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
print("y=%d" % sum(data[::4096]))"""
    command = [sys.executable, "-Sc", program, str(tmp_path / "data"), "{x}"]
    assert grid(client, command, 1, memory="60Mi").trials[0].reason == "Completed"


def test_a_containers_file_cache_is_left_out_under_either_cgroup_version():
    first = {"total_inactive_file": 30, "total_active_file": 50, "active_file": 1}
    second = {"inactive_file": 30, "active_file": 45, "slab_reclaimable": 5, "shmem": 10}
    for stats in (first, second):
        assert unreclaimable_bytes({"memory_stats": {"usage": 100, "stats": stats}}) == 20
