"""ZeRO stage 2, which steps the real optimizer once for each group of parameters."""

import sys

import deepspeed
import torch
from torch import nn

# Or DeepSpeed compiles its own collectives for the CPU first, which takes half a minute.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def audit():
    return sum(i * i for i in range(2_000_000))


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))
    groups = [{"params": list(model[0].parameters())}, {"params": list(model[2].parameters())}]
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_accumulation_steps": 2,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
    }
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(groups), config=config
    )
    for epoch in range(2):
        engine.train()
        for index, x in enumerate(torch.randn(40, 8, 32)):
            engine.backward(engine(x).square().mean())
            engine.step()
            if index % 2 and "--slow" in sys.argv:
                audit()
        engine.eval()
        with torch.no_grad():
            losses = [engine(x).square().mean().item() for x in torch.randn(20, 8, 32)]
        print("loss", sum(losses).hex())
        engine.save_checkpoint("out", tag=str(epoch))


main()
