"""Three ranks, of which rank 1 goes astray. PyTorch's Flight Recorder dumps them at each stage."""

import os
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

PATIENCE = timedelta(seconds=120)


def dump(case):
    """The ranks meet through the store, which the recorder does not see."""
    recorder = torch._C._distributed_c10d
    for form, data in (
        ("pkl", recorder._dump_fr_trace()),
        ("json", recorder._dump_fr_trace_json()),
    ):
        file = Path(sys.argv[1], f"{case}-{form}", f"trace_{rank}.{form}")
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(data)
    store.set(f"{case} {rank}", "")
    store.wait([f"{case} {peer}" for peer in range(3)], PATIENCE)


def until_retired():
    """Gloo's own thread retires an entry a moment after the call has returned."""
    while b'"retired":false' in torch._C._distributed_c10d._dump_fr_trace_json():
        time.sleep(0.01)


def warm_up():
    for _ in range(3):
        dist.all_reduce(torch.ones(4))
        dist.all_reduce(torch.ones(4), group=group)


def average_without_waiting():
    return dist.all_reduce(torch.ones(4), group=group, async_op=True)


dist.init_process_group("gloo", timeout=PATIENCE)
rank, store = dist.get_rank(), dist.distributed_c10d._get_default_store()
group = dist.new_group(timeout=PATIENCE)
warm_up()
until_retired()
dump("healthy")

work = None if rank == 1 else average_without_waiting()
dump("waiting")
(work or average_without_waiting()).wait()

if rank != 1:
    options = dist.AllreduceOptions()
    options.timeout = timedelta(seconds=0.2)
    with suppress(RuntimeError):
        group.allreduce([torch.ones(4)], options).wait()
until_retired()
dump("timed_out")
store.set(f"left {rank}", "")
if rank == 0:  # It holds the store.
    store.wait(["left 1", "left 2"], PATIENCE)
os._exit(0)
