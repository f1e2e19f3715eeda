"""A loop written for `accelerate launch`."""

import torch
from accelerate import Accelerator
from chores import Monitor, evaluate
from loading import training_loader, validation_loader
from meter import Meter, parse_options
from model import LanguageModel, token_loss


def main() -> None:
    options = parse_options()
    meter = Meter(options)
    accelerator, monitor, model = Accelerator(cpu=True), Monitor(meter), LanguageModel(meter)
    model, optimizer, loader, validation = accelerator.prepare(
        model,
        torch.optim.AdamW(model.parameters(), lr=1e-3),
        training_loader(meter),
        validation_loader(meter),
    )
    while not meter.is_over:
        for batch in loader:
            meter.begin()
            logits = model(batch["input_ids"])
            loss = token_loss(logits, batch["labels"])
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            meter.end(batch["input_ids"].numel(), loss.item())
            monitor.watch_outputs(logits.detach(), batch["labels"])
            monitor.watch_model(model)
            if meter.every(options.eval_every):
                accelerator.print(f"validation loss {evaluate(model, validation):.3f}")
            if meter.every(options.save_every):
                accelerator.save_state(str(options.out / "state"))
            if meter.is_over:
                break
    accelerator.end_training()


if __name__ == "__main__":
    main()
