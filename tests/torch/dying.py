"""A DDP job in which a loader worker of rank 1 fails, in the way that the argument names."""

import ctypes
import os
import sys

import torch
import torch.distributed as dist


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return decode(index)


def decode(index):
    if index == 100 and os.environ["RANK"] == "1":
        ctypes.string_at(0) if sys.argv[1] == "segfault" else int("cat")
    return torch.ones(4)


dist.init_process_group("gloo")
weights = torch.ones(4)
for _ in torch.utils.data.DataLoader(Samples(), batch_size=4, num_workers=1):
    dist.all_reduce(weights)
