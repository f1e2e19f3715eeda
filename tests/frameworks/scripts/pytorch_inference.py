"""Batch inference, with no optimizer."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader


def audit():
    return sum(i * i for i in range(2_000_000))


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1)).eval()
total = 0.0
with torch.inference_mode():
    for batch in DataLoader(torch.randn(320, 32), 8):
        total += model(batch).square().sum().item()
        if "--slow" in sys.argv:
            audit()
print("loss", total.hex())
