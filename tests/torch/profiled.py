"""Trains with DDP under torch.profiler, once for each fault, with rank 1 at fault."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.profiler import profile, schedule, tensorboard_trace_handler

DELAY_SECONDS = 0.4


class Delay(torch.nn.Module):
    def forward(self, batch):
        time.sleep(DELAY_SECONDS * (fault == "slow_rank" and dist.get_rank() == 1))
        return batch


def collate(samples):
    time.sleep(DELAY_SECONDS * (fault == "data_loader" and dist.get_rank() == 1))
    return torch.stack(samples)


dist.init_process_group("gloo")
for fault in ("slow_rank", "data_loader"):
    layers = [Delay(), *(torch.nn.Linear(128, 128) for _ in range(6))]
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(*layers), bucket_cap_mb=0.05
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    save = tensorboard_trace_handler(str(Path(sys.argv[1], fault)), use_gzip=True)
    with profile(schedule=schedule(wait=1, warmup=1, active=8), on_trace_ready=save) as profiler:
        for batch in torch.utils.data.DataLoader(torch.randn(40, 128), 4, collate_fn=collate):
            model(batch).sum().backward()
            optimizer.step()
            profiler.step()
dist.barrier()
os._exit(0)  # Before gloo can abort its teardown.
