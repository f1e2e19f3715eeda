"""An ordinary DDP script that knows nothing of Trimtab.

It trains in rounds. Before each, rank 0 waits for a line on standard input: the number of steps.
"""

import argparse
import atexit
import io
import json
import os
import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--two-optimizers", action="store_true")
parser.add_argument("--bucket-views", action="store_true")
parser.add_argument("--hook", choices=["early", "late"])
parser.add_argument("--compile", choices=["model", "inner", "step"])
parser.add_argument("--uneven", action="store_true")
options = parser.parse_args()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(16, 32), nn.Linear(32, 1)

    def forward(self, x):
        return self.last(self.first(x).tanh())


dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
inputs = torch.randn(256, 16)
loader = DataLoader(
    TensorDataset(inputs, inputs.sum(1, keepdim=True).sin()), 8, num_workers=options.workers
)
layers = Network()
inner = (
    torch.compile(layers, backend="eager", fullgraph=True) if options.compile == "inner" else layers
)
ddp = DistributedDataParallel(inner, gradient_as_bucket_view=options.bucket_views)
model = torch.compile(ddp, backend="eager") if options.compile == "model" else ddp
parts = [layers.first, layers.last] if options.two_optimizers else [layers]
optimizers = [torch.optim.SGD(part.parameters(), lr=0.05, momentum=0.9) for part in parts]
criterion = nn.MSELoss()
hook_calls = []


def own_hook(state, bucket):
    hook_calls.append(state)
    return fp16_compress_hook(None, bucket)


if options.hook == "late":
    with torch.no_grad():
        model(inputs[:1])
if options.hook:
    ddp.register_comm_hook("its state", own_hook)


def endless():
    while True:
        yield from loader


def learn(batches):
    for number, (x, y) in enumerate(batches, 1):
        with nullcontext() if number == len(batches) else ddp.no_sync():
            loss = criterion(model(x), y)
            loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad(set_to_none=optimizer is optimizers[0])
    return loss.detach()


if options.compile == "step":
    learn = torch.compile(learn, backend="eager")

batches = endless()
losses = []
while True:
    steps = torch.tensor(int(sys.stdin.readline() or 0) if rank == 0 else 0)
    dist.broadcast(steps, 0)
    if not steps:
        break
    with ddp.join(divide_by_initial_world_size=False) if options.uneven else nullcontext():
        for _ in range(steps + (rank if options.uneven else 0)):
            losses.append(learn([next(batches) for _ in range(options.accumulate)]).item().hex())
    torch.save(layers.state_dict(), io.BytesIO())
    dist.all_reduce(torch.ones(3), async_op=True).wait()
    if rank == 0:
        print("done", flush=True)

everyones = [None] * dist.get_world_size()
dist.all_gather_object(everyones, losses)
if rank == 0:
    counters = torch._dynamo.utils.counters
    summary = {
        "losses": everyones,
        "hook_calls": hook_calls,
        "graphs": counters["stats"]["unique_graphs"],
    }
    print(json.dumps(summary), flush=True)
dist.destroy_process_group()

# Gloo's threads sometimes abort a process whose interpreter is being torn down, with or without
# Trimtab. So the exit functions run, and the teardown is skipped.
atexit._run_exitfuncs()
os._exit(0)
