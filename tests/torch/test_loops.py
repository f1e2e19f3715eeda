"""What is inferred from plain loops. Each case is a script of its own, and needs no service."""

from textwrap import dedent

import pytest

from tests.torch.forking import IMPORT_TORCH, fork_server

PROLOGUE = """
from watched import *
import copy, io, time, torch, trimtab
from torch import nn
from torch.utils.data import DataLoader

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 1)
        self.phases = []

    def forward(self, x, extra=None):
        self.phases.append(phase())
        return self.layer(x)

model = Net()
x = torch.ones(4, 2)
IN_STEP, IN_EVALUATION = "step/forward", "evaluation/forward"
"""
TRAINING = """
optimizer = torch.optim.SGD(model.parameters(), 0.01)

def learn(batch=x):
    model(batch).sum().backward()
    optimizer.step()
"""


@pytest.fixture(scope="module")
def run_watched():
    """As under `trimtab run`, the integration is there before PyTorch is imported."""
    with fork_server(f"import trimtab; trimtab.trace_torch(); {IMPORT_TORCH}") as run:
        yield run


@pytest.fixture
def script(request, tmp_path):
    def run(source, *, trains=True, before=""):
        file = tmp_path / "script.py"
        file.write_text(dedent(before) + PROLOGUE + TRAINING * trains + dedent(source))
        run_file = request.getfixturevalue("run_forked" if before else "run_watched")
        assert "trimtab" not in run_file(file).stderr

    return run


def test_a_step_has_its_micro_batches_work_and_counts_when_the_scaler_skips_it(script):
    script("""
        scaler = torch.amp.GradScaler("cpu")
        for factor in (1.0, float("inf"), 1.0):
            for _ in range(2):
                loss = model(x, extra={"masks": [torch.ones(50)]}).sum() * factor
                scaler.scale(nn.MSELoss()(loss, torch.zeros(()))).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert works() == [100] * 3
        assert counted("PARAMETERS") == 3 and not counted("SHARDED")
        assert seconds("step", "optimizer") > 0 and phase() == ""
    """)


def test_the_passes_of_a_closure_are_not_the_optimizers_time(script):
    script(
        """
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
        def closure():
            optimizer.zero_grad()
            loss = model(x).square().sum()
            loss.backward()
            return loss
        for _ in range(3):
            optimizer.step(closure)
        assert len(works()) == 3 and set(model.phases) == {IN_STEP}
        """,
        trains=False,
    )


@pytest.mark.parametrize("gradients", [False, True])
def test_evaluation_lasts_until_training_goes_on_or_a_save(script, gradients):
    passive = "evaluation/forward" if gradients else "evaluation/inference"
    script(f"""
        def noting(seen):
            return lambda samples: seen.append(phase()) or torch.stack(samples)
        trained, tested = [], []
        training = DataLoader(x, 2, collate_fn=noting(trained))
        testing = DataLoader(x, 2, collate_fn=noting(tested))
        for epoch in range(3):
            model.train()
            for batch in training:
                learn(batch)
            model.eval()
            with torch.set_grad_enabled({gradients}):
                for batch in testing:
                    model(batch)
            assert phase() == "evaluation"
        torch.save(model.state_dict(), io.BytesIO())
        assert model.phases == ([IN_STEP] * 2 + [{passive!r}] * 2) * 3
        assert len(set(trained)) == 1 and "evaluation" not in trained[0]
        assert all("evaluation" in each for each in tested[1:])
        assert (len(works()), counted("EVALUATIONS"), counted("SAVES"), phase()) == (6, 3, 1, "")
    """)


def test_a_teacher_is_part_of_the_step_and_an_average_run_now_and_then_is_not(script):
    script("""
        teacher, average = Net().eval(), Net().eval()
        for number, batch in enumerate(DataLoader(torch.ones(12, 2)), 1):
            with torch.no_grad():
                teacher(batch)
            learn(batch)
            if number % 4 == 0:
                with torch.no_grad():
                    average(x)
        assert set(teacher.phases[2:]) == set(model.phases) == {IN_STEP}
        assert average.phases == [IN_EVALUATION] * 3
        assert works() == [2] * 12 and counted("EVALUATIONS") == 3
    """)


def test_a_model_that_is_trained_in_eval_mode_is_not_evaluating(script):
    script("""
        for mode in [False] * 3 + [True] * 3 + [False] * 3:
            model.train(mode)
            learn()
        # Only the optimizer's step shows that the first pass after a switch was training.
        assert model.phases == [IN_STEP] * 6 + [IN_EVALUATION] + [IN_STEP] * 2
        assert len(works()) == 9
    """)


def test_with_no_optimizer_a_step_is_a_batch_or_else_a_call_of_the_leading_module(script):
    script(
        """
        head = Net()
        with torch.inference_mode():
            for batch in DataLoader(x, 2):
                for _ in range(3):
                    model(batch)
            assert works() == [12] * 2
            next(iter(DataLoader(x)))
            for _ in range(4):
                model(x), head(x)
        assert works()[2:] == [16] * 3 and not counted("EVALUATIONS")
        """,
        trains=False,
    )


def test_a_trial_pass_before_the_optimizer_is_made_is_no_step(script):
    script("model(torch.ones(9, 2))\n" + TRAINING + "learn()\nassert works() == [8]", trains=False)


def test_starting_a_loaders_workers_is_a_wait_for_data_and_leaves_no_span(script):
    script("""
        class SlowToStart(list):
            def __iter__(self):
                time.sleep(0.2)
                return super().__iter__()
        batches = SlowToStart([[0, 1], [2, 3]])
        for batch in DataLoader(x, batch_sampler=batches, num_workers=1):
            learn(batch)
        assert seconds("loading") > 0.2 and spans()["dataloader"] == 2
    """)


def test_debug_modes_are_reported_with_their_steps(script):
    script("""
        learn()
        torch.autograd.set_detect_anomaly(True)
        with torch.profiler.profile():
            learn(), learn()
        learn()
        assert modes() == {"anomaly detection": (2, None), "torch.profiler": (2, 4)}
    """)


def test_compilations_are_timed_even_after_a_reset(script):
    script("""
        model = torch.compile(nn.Sequential(nn.Linear(2, 1)), backend="aot_eager", fullgraph=True)
        for _ in range(2):
            torch.compiler.reset()
            learn(), learn()
        assert len(works()) == 4 and counted("COMPILATIONS") == 2
    """)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_loaders_worker_is_sampled_however_it_starts(script, method):
    source = f"""
        import threading
        def collate(samples):
            return [thread.name for thread in threading.enumerate()]
        if __name__ == "__main__":
            loader = DataLoader(
                [0], num_workers=1, collate_fn=collate, multiprocessing_context="{method}"
            )
            assert "trimtab" in next(iter(loader))
    """
    script(source, trains=False)


def test_steps_are_seen_when_the_optimizer_and_its_scheduler_came_first(script):
    before = """
        import torch
        early = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(early.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    """
    after = """
        for each in [optimizer] * 2 + [torch.optim.Adam(early.parameters())] * 4:
            early(x).sum().backward()
            each.step()
        # The second optimizer takes the lead at its third step.
        assert works() == [8, 8, 24, 8]
    """
    script(after, trains=False, before=before)
