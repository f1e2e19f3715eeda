"""A plain PyTorch loop: alone, or under torchrun with DDP."""

import os

import torch
from common import ROWS, Pictures, Progress, parse_options
from network import classifier
from torch.utils.data import DataLoader, DistributedSampler


def main() -> None:
    options, ranks = parse_options(), int(os.environ.get("WORLD_SIZE", "1"))
    torch.set_num_threads(options.threads)
    if options.debug:
        torch.autograd.set_detect_anomaly(True)
    model, pictures, sampler = classifier(), Pictures(options, ranks), None
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
        sampler = DistributedSampler(pictures)
    loader = DataLoader(pictures, ROWS, sampler=sampler, num_workers=options.workers)
    optimizer = torch.optim.AdamW(model.parameters())
    progress = Progress(options)
    for batch in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch["pixel_values"]), batch["labels"]).backward()
        optimizer.step()
        progress.step_ended()
    torch.save(model.state_dict(), "last.pt")
    if ranks > 1:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
