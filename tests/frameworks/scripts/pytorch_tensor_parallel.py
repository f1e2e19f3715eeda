"""Tensor parallelism on two ranks, of which one may be slow, with a save in the background."""

import atexit
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def audit():
    return sum(i * i for i in range(2_000_000))


dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 2))
plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(40):
    loss = model(torch.randn(8, 32)).square().mean()
    if "--slow" in sys.argv and dist.get_rank() == 1:
        audit()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
dcp.async_save(model.state_dict(), checkpoint_id="out").result()
os.write(1, f"loss {loss.item().hex()}\n".encode())
dist.barrier()

# Gloo's threads sometimes abort a process whose interpreter is being torn down, with or without
# Trimtab. So the exit functions run, and the teardown is skipped.
atexit._run_exitfuncs()
os._exit(0)
