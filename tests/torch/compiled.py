"""Compiles code in many ways, and prints all that the compiler made of it."""

import gc
import json
import sys
import warnings

if "--watched" in sys.argv:
    import watched

    from trimtab.probe.collections import watch_collections

    watch_collections(watched.recorder.account)

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo import convert_frame, utils
from torch.distributed import _functional_collectives as functional


class Network(nn.Module):
    def __init__(self, *, breaks=False):
        super().__init__()
        self.first, self.last, self.breaks = nn.Linear(2, 2), nn.Linear(2, 1), breaks

    def forward(self, x):
        x = self.first(x)
        if self.breaks:
            gc.collect(1)
        return self.last(x)


def compiled(what, **options):
    return torch.compile(what, backend="aot_eager", **options)


def train(model, *, whole=False, update=False):
    optimizer = torch.optim.Adam(model.parameters())
    step = compiled(optimizer.step) if update else optimizer.step

    def learn():
        loss = model(torch.ones(3, 2)).sum()
        loss.backward()
        step()
        return loss

    run = compiled(learn) if whole else learn
    return [run().item().hex() for _ in range(3)]


def in_place(model):
    model.compile(backend="aot_eager", fullgraph=True)
    return model


def reduce(x):
    x = x + 1
    dist.all_reduce(x, op=dist.ReduceOp.MAX)
    return functional.wait_tensor(functional.all_reduce(x, "sum", dist.group.WORLD))


def load_and_save(loader):
    total = torch.zeros(2)
    for batch in loader:
        total = total + batch[0]
    with torch.autograd.set_detect_anomaly(False):
        dist.broadcast(total, 0)
    return total * 2


CASES = {
    "model": lambda: train(compiled(Network(), fullgraph=True)),
    "library model": lambda: train(compiled(nn.Sequential(nn.Linear(2, 1)), fullgraph=True)),
    "in place": lambda: train(in_place(Network())),
    "graph break": lambda: train(compiled(Network(breaks=True))),
    "whole step": lambda: train(Network(), whole=True),
    "optimizer": lambda: train(Network(), update=True),
    "ddp": lambda: train(compiled(nn.parallel.DistributedDataParallel(Network()))),
    "collectives": lambda: compiled(reduce, fullgraph=True)(torch.ones(2)).tolist(),
    "loader": lambda: compiled(load_and_save)(
        torch.utils.data.DataLoader(torch.ones(2, 2))
    ).tolist(),
    "export": lambda: str(torch.export.export(Network(), (torch.ones(3, 2),)).graph),
    "trace": lambda: str(torch.fx.symbolic_trace(Network()).graph),
}

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
report = {}
for name, case in CASES.items():
    torch.manual_seed(0)
    torch.compiler.reset()
    utils.counters.clear()
    with warnings.catch_warnings(record=True) as caught:
        result = case()
    codes = [code for reference in convert_frame.output_codes.seen if (code := reference())]
    report[name] = {
        "result": result,
        "graphs": utils.counters["stats"]["unique_graphs"],
        "breaks": sum(utils.counters["graph_break"].values()),
        "frames": sorted(code.co_name for code in codes),
        "warnings": len(caught),
    }
print(json.dumps(report))
dist.destroy_process_group()
