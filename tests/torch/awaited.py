"""Collectives whose tensors are taken to be on a device. Prints the spans after each stage."""

import json

import torch
import torch.distributed as dist
import watched

torch.Tensor.is_cuda = True
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
total, seen = torch.ones(3), []
work = dist.all_reduce(total, async_op=True)
work.get_future().wait()
seen.append(watched.spans())
work.wait()
seen.append(watched.spans())
with dist._coalescing_manager(async_ops=True) as batch:
    dist.all_reduce(total, async_op=True)
batch.wait()
dist.reduce(total, 0)
seen.append(watched.spans())
print(json.dumps({"spans": seen, "collectives": watched.recorder.collectives}))
