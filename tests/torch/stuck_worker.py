"""An unedited DDP job, in which a loader worker of rank 1 never returns its 80th sample."""

import threading

import torch
import torch.distributed as dist


class Samples(torch.utils.data.Dataset):
    def __init__(self, rank):
        self.rank = rank

    def __len__(self):
        return 200

    def __getitem__(self, index):
        if (self.rank, index) == (1, 80):
            threading.Event().wait()
        return torch.ones(4)


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for batch in torch.utils.data.DataLoader(Samples(dist.get_rank()), 4, num_workers=1):
    model(batch).sum().backward()
    optimizer.step()
