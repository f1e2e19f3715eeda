"""A plain loop, with loader workers, accumulation, evaluation and saves."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def audit():
    return sum(i * i for i in range(2_000_000))


def batches(count, workers=0):
    examples = TensorDataset(torch.randn(8 * count, 32), torch.randn(8 * count, 1))
    return DataLoader(examples, 8, shuffle=True, num_workers=workers)


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.Dropout(), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    training, held_out = batches(40, workers=1), batches(20)
    for epoch in range(2):
        model.train()
        for number, (x, y) in enumerate(training, 1):
            nn.functional.mse_loss(model(x), y).backward()
            if number % 2 == 0:
                if "--slow" in sys.argv:
                    audit()
                optimizer.step()
                optimizer.zero_grad()
        model.eval()
        with torch.no_grad():
            losses = [nn.functional.mse_loss(model(x), y).item() for x, y in held_out]
        print("loss", sum(losses).hex())
        torch.save({"model": model, "optimizer": optimizer}, f"{epoch}.pt")


if __name__ == "__main__":
    main()
