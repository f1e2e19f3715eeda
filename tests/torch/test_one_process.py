"""`trimtab.trace_torch()` beside the other things that scripts do."""

import textwrap
from collections import Counter

import pytest

PROLOGUE = """
import copy, io, multiprocessing, pickle, sys, time, torch, trimtab
trimtab.trace_torch()
job = trimtab.init(sys.argv[1])
client = trimtab.Client()
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.Adam(model.parameters())

def learn():
    model(torch.ones(2)).sum().backward()
    optimizer.step()

def switch_on():
    while client.trace_on(job.name).delivery != "applied":
        time.sleep(0.05)
"""


@pytest.fixture
def script(stack, job, run_forked, tmp_path):
    def run(source):
        file = tmp_path / "script.py"
        file.write_text(PROLOGUE + textwrap.dedent(source))
        run_forked(file, job, env=stack.environment)

    return run


def test_models_and_functions_still_pickle_and_script(script, client, job):
    script("""
        for _ in range(3):
            learn()
        assert b"trimtab" not in pickle.dumps((copy.deepcopy(model), optimizer))
        assert pickle.loads(pickle.dumps(torch.distributed.all_reduce))
        assert torch.jit.script(model)(torch.ones(2)) == model(torch.ones(2))

        @torch.jit.script
        def scripted(x: torch.Tensor):
            torch.autograd.backward(x)
            torch.save(x, "x.pt")
    """)
    assert [step.number for step in client.steps(job)] == [1, 2, 3]


def test_steps_are_seen_when_the_whole_step_is_compiled(script, client, job):
    script("""
        compiled = torch.compile(learn, backend="eager")
        for _ in range(12):
            compiled()
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] in range(1, 5)
    """)
    assert [step.number for step in client.steps(job)] == list(range(1, 13))


def test_what_the_script_marks_itself_is_not_doubled(script, client, job):
    script("""
        switch_on()
        for x in job.iterate(torch.utils.data.DataLoader(torch.ones(5, 2))):
            with job.step():
                with job.forward():
                    loss = model(x).sum()
                loss.backward()
                optimizer.step()
            with job.checkpoint():
                torch.save(model, io.BytesIO())
    """)
    kinds = ("dataloader", "step", "forward", "backward", "save_checkpoint")
    assert Counter(span.name for span in client.spans(job)) == dict.fromkeys(kinds, 5)


def test_a_helper_process_that_calls_the_model_is_no_new_run(script, client, job):
    script("""
        learn()
        helper = multiprocessing.get_context("fork").Process(target=model, args=[torch.ones(2)])
        helper.start()
        helper.join()
        assert helper.exitcode == 0
    """)
    assert len(client.runs(job)) == 2  # The fixture's and the script's.


def test_a_capture_gives_way_to_the_scripts_own_profiler(script):
    script("""
        from concurrent.futures import ThreadPoolExecutor
        switch_on()
        schedule = torch.profiler.schedule(wait=8, warmup=1, active=1)
        with torch.profiler.profile(schedule=schedule) as own, ThreadPoolExecutor() as pool:
            capture = pool.submit(client.capture, job.name, "traces", steps=30)
            while not capture.done():
                learn()
                own.step()
                time.sleep(0.05)
        assert capture.result().errors == {0: "the program is running a profiler of its own"}
    """)
