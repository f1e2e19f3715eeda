"""Reads loaders of many kinds for two epochs, and prints their samples and their workers."""

import functools
import json
import random
import tempfile

import numpy as np
import torch
from torch.utils import data

SIZE = 24
shared_generator = np.random.default_rng(0)


class Plain(data.Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return index


class Unpicklable(Plain):
    def __init__(self):
        self.generator = random.Random(0)
        self.transform = lambda index: index + 1

    def __getitem__(self, index):
        return self.transform(index)


class PerEpoch(Plain):
    epoch = 0

    def __getitem__(self, index):
        return index + 100 * self.epoch


class OpensLazily(Plain):
    def __init__(self):
        self.file = None

    def __getitem__(self, index):
        self.file = self.file or open(__file__, "rb")  # noqa: PTH123, SIM115
        self.file.seek(index)
        return self.file.read(1)[0]


class HoldsAFile(OpensLazily):
    def __init__(self):
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.file.write(bytes(range(SIZE)))


class Caches(Plain):
    def __init__(self):
        self.cache = [None] * 1000

    def __getitem__(self, index):
        self.cache[500 + index] = index
        return index


class Memoizes(Plain):
    @functools.cache  # noqa: B019
    def __getitem__(self, index):
        return index


class OwnGenerator(Plain):
    def __getitem__(self, index):
        return int(shared_generator.integers(10**6))


class GlobalGenerator(Plain):
    def __getitem__(self, index):
        return index + int(np.random.rand() > 2)


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(SIZE))


class OnlySeeds(data.IterableDataset):
    def __iter__(self):
        random.seed(data.get_worker_info() and data.get_worker_info().id)
        yield from range(SIZE)


class Sharded(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        yield from range(worker.id, SIZE, worker.num_workers) if worker else range(SIZE)


class LosesTheRest(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        part = 25 // (worker.num_workers if worker else 1)
        yield from range(part * (worker.id if worker else 0), 25)[:part]


class Resumable(data.Sampler):
    def __init__(self):
        self.done = 0

    def __iter__(self):
        for index in range(SIZE):
            self.done += 1
            yield index


torch.manual_seed(0)
make = functools.partial(data.DataLoader, batch_size=4)
loaders = {
    "plain": make(Plain(), shuffle=True, generator=torch.Generator().manual_seed(0)),
    "subset": make(data.Subset(Plain(), range(8))),
    "unpicklable": make(Unpicklable()),
    "per epoch": make(PerEpoch()),
    "opens lazily": make(OpensLazily()),
    "global generator": make(GlobalGenerator()),
    "sharded": make(Sharded()),
    "holds a file": make(HoldsAFile()),
    "caches": make(data.Subset(Caches(), range(8))),
    "memoizes": make(Memoizes()),
    "own generator": make(OwnGenerator()),
    "reseeds alike": make(GlobalGenerator(), worker_init_fn=np.random.seed),
    "stream": make(Stream()),
    "repeated stream": make(Stream(), num_workers=1),
    "only seeds": make(OnlySeeds()),
    "loses the rest": make(LosesTheRest()),
    "drops last": make(Sharded(), batch_size=5, drop_last=True),
    "resumable": make(Plain(), sampler=Resumable()),
}
torch.multiprocessing.set_start_method("spawn")
loaders["repeated stream"].multiprocessing_context = "fork"
found = {}
for name, loader in loaders.items():
    epochs = []
    for loader.dataset.epoch in range(2):
        epochs.append(sorted(torch.cat(list(loader)).tolist()))
    found[name] = {"epochs": epochs, "workers": loader.num_workers}
print(json.dumps(found))
