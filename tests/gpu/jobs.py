"""Plain PyTorch jobs, which import nothing of ours. The argument names one."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

ON_GPU = os.environ.get("TEST_DEVICE") != "cpu"
RANK = int(os.environ.get("RANK", "0"))
PARENT = os.getppid()
DEVICE = torch.device("cuda", RANK) if ON_GPU else torch.device("cpu")
# Layers of this width keep any GPU busy for far longer than their launch takes.
WIDE = 4096 if ON_GPU else 128


def trainer(width=WIDE, layers=4, wrap=lambda model: model):
    """Returns a function that makes one step, and waits for nothing."""
    model = wrap(nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))).to(DEVICE))
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    batch = torch.ones(width, width, device=DEVICE)

    def step():
        optimizer.zero_grad(set_to_none=False)
        loss = model(batch).mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def until_stopped(step):
    step()
    if not RANK:
        print("ready", flush=True)
    # The script that forks the ranks passes no signal on, so each ends once that has gone.
    while os.getppid() == PARENT:
        step()
    os._exit(0)


def join():
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if ON_GPU else "gloo")


def healthy():
    until_stopped(trainer())


def timed():
    """Waits for each step, and first prints how long one takes."""
    step = trainer()
    seconds = []
    for _ in range(20):
        began = time.perf_counter()
        step().item()
        seconds.append(time.perf_counter() - began)
    print(json.dumps(sorted(seconds)[10]), flush=True)
    until_stopped(lambda: step().item())


def starved():
    until_stopped(trainer(width=8, layers=100))


def only_pins_memory():
    pinned = torch.ones(8).pin_memory()
    model = nn.Linear(512, 512)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)

    def step():
        (model(torch.ones(512, 512)).mean() * pinned[0]).backward()
        optimizer.step()

    until_stopped(step)


def graphed():
    """Says that it is ready before it captures, and captures once it has been told to."""
    step = trainer()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
        print("ready", flush=True)
        input()
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    until_stopped(graph.replay)


def allocate_too_much():
    return torch.empty(2**50, dtype=torch.uint8, device=DEVICE)


def out_of_memory():
    trainer()().item()
    allocate_too_much()


def leaking():
    step, kept = trainer(), []

    def step_and_keep():
        step().item()
        kept.append(torch.ones(2**20, dtype=torch.uint8, device=DEVICE))
        time.sleep(0.1)

    until_stopped(step_and_keep)


def collectives():
    join()
    step, size = trainer(), dist.get_world_size()
    parts = [torch.ones(1024, device=DEVICE) for _ in range(size)]

    def step_and_exchange():
        step()
        dist.all_reduce(parts[0], dist.ReduceOp.MAX, async_op=True).wait()
        if ON_GPU:
            dist.all_to_all([torch.empty_like(each) for each in parts], parts)
        with dist._coalescing_manager(device=DEVICE if ON_GPU else None, async_ops=True) as batch:
            for each in parts:
                dist.all_reduce(each, dist.ReduceOp.MAX, async_op=True)
        batch.wait()
        assert parts[0].mean().item() == 1

    until_stopped(step_and_exchange)


def sharded():
    def shard(model):
        mesh = dist.init_device_mesh(DEVICE.type, (2,))
        for part in (*model, model):
            fully_shard(part, mesh=mesh)
        return model

    join()
    until_stopped(trainer(wrap=shard))


def wait_for_a_file():
    time.sleep(3600)


def hanging():
    """Rank 1 stops. Rank 0's host runs ahead by three collectives, and then waits."""
    join()
    step, total = trainer(), torch.ones(8, device=DEVICE)
    for number in range(100):
        step()
        if RANK == 1 and number == 50:
            wait_for_a_file()
        for _ in range(3):
            dist.all_reduce(total, dist.ReduceOp.MAX)
        total.sum().item()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
