"""A plain PyTorch loop: alone, or with DDP over Gloo under torchrun or `mp.spawn`."""

import itertools
import os
from pathlib import Path

import mishaps
import samples
import torch
import torch.distributed as dist
from story import OPTIONS, has, wait_for_device


def train(model: torch.nn.Module) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batches = itertools.chain.from_iterable(itertools.repeat(samples.loader()))
    for step, batch in enumerate(itertools.islice(batches, OPTIONS.steps), 1):
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        wait_for_device()
        optimizer.step()
        mishaps.after_step(step)


def main(spawned_rank: int | None = None) -> None:
    meeting = {}
    if spawned_rank is not None:
        os.environ["RANK"] = str(spawned_rank)
        place = Path("rendezvous").resolve().as_uri()
        meeting = {"init_method": place, "rank": spawned_rank, "world_size": OPTIONS.spawn}
    is_distributed = "RANK" in os.environ
    if has("no_show"):
        mishaps.wait_for_marker()
    if is_distributed:
        dist.init_process_group("gloo", **meeting)
    mishaps.at_start_up()
    model = samples.Classifier()
    train(torch.nn.parallel.DistributedDataParallel(model) if is_distributed else model)
    mishaps.at_the_end()
    if is_distributed:
        dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=OPTIONS.spawn) if OPTIONS.spawn else main()
