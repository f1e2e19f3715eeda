"""Two ranks train in several ways, and rank 1 is slow. Rank 0 prints how long it waited."""

import json
import os
import sys
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

if is_watched := "--watched" in sys.argv:
    import watched

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

STEPS, DELAY_SECONDS, PATIENCE_SECONDS = 3, 0.2, 20
delays = count()


def delay():
    """Holds rank 1 back for a time that begins when rank 0 communicates, however late that is."""
    if not is_watched:
        return
    go_on = Path(sys.argv[1], f"go-on-{next(delays)}")
    if rank == 0:
        threading.Thread(target=release, args=[go_on, watched.seconds("communication")]).start()
    else:
        wait_until(go_on.exists)


def release(go_on, waited):
    wait_until(lambda: watched.seconds("communication") > waited)
    time.sleep(DELAY_SECONDS)
    go_on.touch()


def wait_until(condition):
    """Gives up in the end, so that a wait that is not seen fails its own case and no other."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)


def layers(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), *(middle or [nn.Tanh()]), nn.Linear(8, 4))


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    losses = []
    for _ in range(STEPS):
        delay()
        loss = model(torch.arange(8.0).view(2, 4) + rank).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item().hex())
    return losses


def ddp(*middle):
    model = DistributedDataParallel(layers(*middle))
    # DDP settles its buckets with a broadcast of its own in the second pass.
    for _ in range(2):
        model(torch.ones(2, 4)).sum().backward()
    return train(model)


def ddp_with_buffers():
    return ddp(nn.BatchNorm1d(8))


def fsdp():
    model = layers()
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
    return train(model)


def tensor_parallel():
    return train(
        parallelize_module(layers(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    )


def point_to_point():
    received = torch.zeros(1)
    for _ in range(STEPS):
        delay()
        sending = dist.P2POp(dist.isend, torch.ones(1) + rank, 1 - rank)
        for work in dist.batch_isend_irecv([sending, dist.P2POp(dist.irecv, received, 1 - rank)]):
            work.wait()
    return received.item()


def asynchronous():
    total = torch.ones(1)
    for _ in range(STEPS):
        delay()
        dist.all_reduce(total, async_op=True).wait()
    return total.item()


def coalesced():
    totals = [torch.ones(1), torch.ones(2)]
    with dist._coalescing_manager(async_ops=True) as manager:
        for each in totals:
            dist.all_reduce(each, async_op=True)
    manager.wait()
    dist.all_reduce_coalesced(totals, async_op=True).wait()
    dist.barrier()
    return [each.tolist() for each in totals]


def listed():
    received = [torch.zeros(3), torch.zeros(3)]
    # Some versions of gloo lack this form, and the call is labelled before it is refused.
    with suppress(RuntimeError):
        dist.all_to_all(received, [torch.ones(3) + rank] * 2)
    return [each.tolist() for each in received]


def replaced_group():
    model = DistributedDataParallel(nn.Linear(1, 1, bias=False))
    alone = [dist.new_group([each]) for each in range(2)][rank]
    gradients = []
    for _ in range(2):
        model.zero_grad()
        model(torch.ones(1) + rank).sum().backward()
        gradients.append(model.module.weight.grad.item())
        model._update_process_group(alone)
    return gradients


def saves():
    state = layers().state_dict()
    dcp.save(state, checkpoint_id=f"{sys.argv[1]}/first")
    dcp.async_save(state, checkpoint_id=f"{sys.argv[1]}/second").result()


def work_in_python():
    class Done(dist.Work):
        def wait(self, timeout=None):
            return True

    return Done().wait()


dist.init_process_group("gloo")
rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
# With no optimizer in the process, DDP's first passes would be steps.
torch.optim.SGD(layers().parameters())
report = {}
for case in (
    *(ddp, ddp_with_buffers, fsdp, tensor_parallel, point_to_point, asynchronous),
    *(coalesced, listed, replaced_group, saves, work_in_python),
):
    dist.barrier()
    if not is_watched:
        report[case.__name__] = {"result": case()}
        continue
    waited, steps = watched.seconds("communication"), len(watched.works())
    watched.recorder.spans.clear()
    watched.recorder.checkpoints.clear()
    report[case.__name__] = {
        "result": case(),
        "waited": (watched.seconds("communication") - waited) / (STEPS * DELAY_SECONDS),
        "steps": len(watched.works()) - steps,
        "spans": watched.spans(),
        "elements": {span[0].name: span[0].elements for span in list(watched.recorder.spans)},
        "saves": len(watched.recorder.checkpoints),
        "sharded": watched.counted("SHARDED"),
    }
if rank == 0:
    print(json.dumps(report), flush=True)
dist.barrier()
os._exit(0)  # Before gloo can abort its teardown.
