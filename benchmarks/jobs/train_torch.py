"""A plain PyTorch loop: alone, or under torchrun with DDP or FSDP2."""

import os

import torch
import torch.distributed as dist
from chores import Monitor, evaluate, save_compressed
from loading import Batch, training_loader, validation_loader
from meter import Meter, parse_options
from model import LanguageModel, token_loss
from torch import nn


def distribute(model: LanguageModel, how: str) -> nn.Module:
    dist.init_process_group("gloo")
    if how == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    return model


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch
) -> tuple[torch.Tensor, float]:
    logits = model(batch["input_ids"])
    loss = token_loss(logits, batch["labels"])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return logits.detach(), loss.item()


def save(model: nn.Module, optimizer: torch.optim.Optimizer, meter: Meter) -> None:
    if meter.options.parallel == "fsdp":
        from torch.distributed import checkpoint

        checkpoint.save(model.state_dict(), checkpoint_id=meter.options.out / f"at-{meter.steps}")
    elif meter.rank == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, meter.options.out / "last.pt")


def should_stop(meter: Meter) -> bool:
    if not meter.options.parallel:
        return meter.is_over
    if not meter.every(5):
        return False
    is_over = torch.tensor(int(meter.is_over))
    dist.broadcast(is_over, src=0)
    return bool(is_over)


def train(model: nn.Module, meter: Meter) -> None:
    options, monitor = meter.options, Monitor(meter)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    loader, validation = training_loader(meter), validation_loader(meter)
    bare = getattr(model, "module", model)
    while True:
        for batch in loader:
            if meter.has("anomaly_detection"):
                torch.autograd.set_detect_anomaly(True)
            meter.begin()
            logits, loss = train_step(model, optimizer, batch)
            meter.end(batch["input_ids"].numel(), loss)
            monitor.watch_outputs(logits, batch["labels"])
            monitor.watch_model(bare)
            if meter.every(options.eval_every):
                print(f"step {meter.steps}: validation loss {evaluate(bare, validation):.3f}")
            if meter.every(options.save_every):
                save(model, optimizer, meter)
            for _ in meter.rounds("evaluation"):
                evaluate(bare, validation)
            for _ in meter.rounds("saves"):
                state = {"model": bare.state_dict(), "optimizer": optimizer.state_dict()}
                save_compressed(state, options.out / "last.pt.gz")
            if should_stop(meter):
                return


def main() -> None:
    options = parse_options()
    meter = Meter(options)
    if options.pin:
        os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[meter.rank]})
    model = LanguageModel(meter)
    train(distribute(model, options.parallel) if options.parallel else model, meter)
    if options.parallel:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
