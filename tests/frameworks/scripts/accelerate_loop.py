"""A loop under Accelerate, with accumulation, evaluation and saves."""

import sys

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def audit():
    return sum(i * i for i in range(2_000_000))


def batches(count):
    return DataLoader(TensorDataset(torch.randn(8 * count, 32), torch.randn(8 * count, 1)), 8)


def main():
    torch.manual_seed(0)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))
    model, optimizer, training, held_out = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), batches(39), batches(20)
    )
    for epoch in range(2):
        model.train()
        for x, y in training:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.mse_loss(model(x), y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients and "--slow" in sys.argv:
                audit()
        model.eval()
        with torch.no_grad():
            losses = [nn.functional.mse_loss(model(x), y).item() for x, y in held_out]
        print("loss", sum(losses).hex())
        accelerator.save_state(f"out/{epoch}")


main()
