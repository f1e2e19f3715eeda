import os
from contextlib import suppress

import accelerate
import deepspeed
import lightning
import torch
import transformers as hf
from deepspeed.pipe import PipelineModule
from recording import forget, has_phase, numbers, open_blocks, phases, run_cases, work
from torch import nn
from torch.utils.data import DataLoader

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
# Transformers imports its classes at first use, which should be before the forks.
Trainer = hf.Trainer


class InterruptionError(Exception):
    pass


class Regression(nn.Linear):
    def forward(self, x, labels=None):
        return {"loss": super().forward(x).square().mean()}


def trainer(*callbacks, trains=True, kind=Trainer, **arguments):
    data = [{"x": x, "labels": 0} for x in torch.randn(32, 4)]
    arguments = hf.TrainingArguments("out", use_cpu=True, disable_tqdm=True, **arguments)
    return kind(
        Regression(4, 1),
        arguments,
        train_dataset=data if trains else None,
        eval_dataset={"first": data, "second": data},
        callbacks=list(callbacks),
    )


def case_trainer_resumes_with_its_own_numbers():
    trainer(max_steps=3, save_steps=3).train()
    forget()
    trainer(max_steps=5).train(resume_from_checkpoint=True)
    assert numbers() == [4, 5], numbers()


def case_trainer_closes_its_blocks_after_an_exception():
    class Failing(Trainer):
        def compute_loss(self, *args, **kwargs):
            assert open_blocks() == ("step", "forward"), open_blocks()
            raise InterruptionError

    with suppress(InterruptionError):
        trainer(kind=Failing).train()
    assert open_blocks() == ()


def case_trainer_stops_early():
    class Stop(hf.TrainerCallback):
        def on_substep_end(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step == 1

    trainer(Stop(), gradient_accumulation_steps=2).train()
    assert numbers() == [1, 2]
    assert work() == [64, 32], work()
    assert open_blocks() == ()


def case_trainer_that_only_evaluates_makes_steps():
    trainer(trains=False).evaluate()
    assert numbers() == list(range(1, 9))
    assert set(work()) == {32}, work()
    assert not has_phase("evaluation")
    assert open_blocks() == ()


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def training_step(self, batch, index):
        return (batch @ self.layer.weight.T).square().mean()

    validation_step = test_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def batches():
    return DataLoader(torch.randn(32, 4), 8)


def fitter(**options):
    return lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, **options)


def case_lightning_resumes_with_its_own_numbers():
    first = fitter(max_epochs=1)
    first.fit(Module(), batches())
    forget()
    fitter(max_epochs=2).fit(
        Module(), batches(), ckpt_path=first.checkpoint_callback.best_model_path
    )
    assert numbers() == [5, 6, 7, 8], numbers()
    assert work() == [32] * 4


def case_lightning_with_two_optimizers_counts_batches():
    class Adversarial(Module):
        def training_step(self, batch, index):
            for optimizer in self.optimizers():
                self.manual_backward(self.layer(batch).sum())
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD([each], 0.1) for each in self.parameters()]

    module = Adversarial()
    module.automatic_optimization = False
    fitter(max_epochs=2).fit(module, batches())
    assert numbers() == list(range(1, 9)), numbers()


def case_lightning_closes_its_blocks_after_an_exception():
    class Failing(Module):
        def on_after_backward(self):
            assert open_blocks()[-1] == "span:on_after_backward"
            raise InterruptionError

    with suppress(InterruptionError):
        fitter(max_epochs=1).fit(Failing(), batches())
    assert open_blocks() == ()


def case_lightning_that_only_tests_makes_steps():
    fitter().validate(Module(), batches())
    fitter(max_epochs=1).test(Module(), batches())
    assert numbers() == list(range(1, 9))
    assert not has_phase("evaluation")
    assert open_blocks() == ()


def case_accelerate_counts_a_skipped_step_once():
    accelerator, model = accelerate.Accelerator(cpu=True), nn.Linear(4, 1)
    accelerator.scaler = torch.amp.GradScaler("cpu")
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 0.1), batches()
    )
    skipped = []
    for x, factor in zip(loader, (1, torch.inf, 1, 1), strict=True):
        accelerator.backward(model(x).sum() * factor)
        optimizer.step()
        optimizer.zero_grad()
        skipped.append(optimizer.step_was_skipped)
    assert skipped == [False, True, False, False]
    assert numbers() == [1, 2, 3, 4]
    assert open_blocks() == ()


def engine(model, **config):
    if not torch.distributed.is_initialized():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
        deepspeed.init_distributed("gloo")
    config |= {"train_micro_batch_size_per_gpu": 8, "gradient_accumulation_steps": 2}
    optimizer = torch.optim.AdamW(model.parameters())
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def learn(*engines):
    for x in batches():
        for each in engines:
            each.backward(each(x).sum())
            each.step()


def case_deepspeed_resumes_with_its_own_numbers():
    first = engine(nn.Linear(4, 1))
    learn(first)
    first.save_checkpoint("out")
    forget()
    first.load_checkpoint("out")
    learn(first)
    assert numbers() == [3, 4], numbers()


def case_deepspeed_stage_3():
    zero = {"stage": 3, "reduce_bucket_size": 1000, "sub_group_size": 1}
    learn(engine(nn.Linear(4, 1), zero_optimization=zero))
    assert numbers() == [1, 2], numbers()
    assert {"step/forward", "step/backward", "step/optimizer"} <= phases(), phases()
    assert open_blocks() == ()


def case_deepspeed_with_two_engines():
    learn(engine(nn.Linear(4, 1)), engine(nn.Linear(4, 1)))
    assert numbers() == [1, 2], numbers()


def case_deepspeed_pipeline():
    engine(nn.Linear(4, 1))
    layers = [nn.Linear(4, 4), nn.Linear(4, 4)]
    pipeline = engine(PipelineModule(layers, num_stages=1, loss_fn=nn.MSELoss()))
    data = iter([(x, x) for x in torch.randn(8, 8, 4)])
    for _ in range(3):
        pipeline.train_batch(data)
    pipeline.eval_batch(data)
    assert numbers() == [1, 2, 3], numbers()
    assert has_phase("evaluation")


def case_trainer_over_deepspeed_counts_once():
    engine(nn.Linear(4, 1))
    os.environ.update(MASTER_ADDR="127.0.0.1", ACCELERATE_USE_DEEPSPEED="true")
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 1000},
    }
    subject = trainer(max_steps=3, gradient_accumulation_steps=2, deepspeed=config)
    subject.train()
    assert isinstance(subject.model_wrapped, deepspeed.DeepSpeedEngine)
    assert numbers() == [1, 2, 3], numbers()


run_cases(globals())
