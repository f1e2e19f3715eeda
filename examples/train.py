"""An ordinary PyTorch script, with an ordinary fault: `trimtab run -- python train.py`."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def log_weights(model: nn.Module) -> list[object]:
    return [np.histogram(p.detach().numpy(), bins=64) for p in model.parameters()]


data = TensorDataset(torch.randn(20_000, 256), torch.randint(10, (20_000,)))
model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.Linear(1024, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
history = []
for _ in range(5):
    for inputs, labels in DataLoader(data, batch_size=256, shuffle=True):
        loss = nn.functional.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(log_weights(model))
