"""Training goes on, and loses nothing, whatever the services and the program do."""

import json
import subprocess
import sys
import textwrap
import time
import uuid

import pytest

from tests.support.ranks import TRAINER, finish, ranks, wait_for_steps, wait_until_connected
from tests.support.stack import TRIMTAB, Stack
from tests.support.waiting import wait_for
from trimtab.errors import NotFoundError
from trimtab_core.rpc.reporter import Reporter
from trimtab_protos.trimtab.collector import v1 as api

# For a condition that reads all of a run's steps or spans, which come only each second or two.
PAUSE = 0.5


def run_program(stack, name, source, status=0, **env):
    with stack.spawn(
        *(sys.executable, "-W", "always::ResourceWarning", "-c", textwrap.dedent(source)),
        env={"TRIMTAB_JOB": name, **env},
        stderr=subprocess.PIPE,
    ) as program:
        output, errors = program.communicate()
    assert program.returncode == status, errors
    return output, errors


def markers(folder):
    lines = [line for file in folder.glob("*/*/*") for line in file.read_text().splitlines(True)]
    return [json.loads(line) for line in lines if line.endswith("\n")]


def test_killing_both_services_loses_no_step_and_the_next_switch_arrives(stack, client, name):
    with ranks(stack, client, name, 2) as running:
        wait_for_steps(client, name)
        with stack.without("switch-service", "metrics-collector"):
            assert [rank.poll() for rank in running] == [None, None]
        wait_for(lambda: client.trace_on(name, "Step").applied_ranks == [0, 1])
        wait_for(lambda: {span.rank for span in client.spans(name)} == {0, 1}, pause=PAUSE)
        results = [finish(rank) for rank in running]
    steps = list(client.steps(name))
    for rank, result in enumerate(results):
        numbers = sorted(step.number for step in steps if step.rank == rank)
        assert numbers == list(range(1, result["steps"] + 1))
    assert (client.job(name).state, client.job(name).run.attempt) == ("succeeded", 1)


def test_an_expiry_holds_while_the_service_is_gone(stack, client, name):
    with ranks(stack, client, name) as (rank,):
        status = client.trace_on(name, "Step", seconds=3, wait_seconds=60)
        assert status.delivery == "applied"
        expiry_ns = status.state.switches[1].expires_at.timestamp() * 1e9
        with stack.without("switch-service"):
            later_ns = expiry_ns + 2e9
            wait_for(
                lambda: any(step.start_ns > later_ns for step in client.steps(name)), pause=PAUSE
            )
            finish(rank)
    assert max(span.start_ns for span in client.spans(name)) < later_ns


def test_steps_go_on_while_the_collector_is_frozen(stack, client, name, tmp_path):
    with ranks(stack, client, name, env={"TRIMTAB_TRACE_DIR": str(tmp_path)}) as (rank,):
        client.trace_on(name, "Step")
        with stack.frozen("metrics-collector"):
            before = len(markers(tmp_path))
            wait_for(lambda: len(markers(tmp_path)) > before + 500, pause=PAUSE)
        made = finish(rank)["steps"]
    assert len(list(client.steps(name))) == made


def test_a_job_that_ends_before_its_first_answer_waits_as_long_as_it_was_told(stack, client, name):
    source = (
        "import trimtab; input(); job = trimtab.init(); print(flush=True); job.finish(timeout=60)"
    )
    with stack.spawn(sys.executable, "-c", source, env={"TRIMTAB_JOB": name}) as program:
        with stack.frozen("metrics-collector"):
            print(file=program.stdin, flush=True)
            program.stdout.readline()
            # Longer than the wait for a collector that has already failed to answer.
            with pytest.raises(subprocess.TimeoutExpired):
                program.wait(4)
        assert program.wait() == 0
    assert client.job(name).state == "succeeded"


@pytest.mark.slow
def test_with_no_services_it_warns_once_and_follows_the_mounted_file(tmp_path):
    switch_file, traces = tmp_path / "profilingSwitch", tmp_path / "traces"
    env = {"TRIMTAB_SWITCH_FILE": str(switch_file), "TRIMTAB_TRACE_DIR": str(traces)}
    with Stack(tmp_path / "never-up").spawn(*TRAINER, env=env, stderr=subprocess.PIPE) as rank:
        switch_file.write_text('{"FP": "on", "Step": "off"}')
        wait_for(lambda: markers(traces))
        assert "trimtab up" in rank.stderr.readline()
        switch_file.write_text('{"FP": "of')
        assert "is ignored: profilingSwitch: must be JSON" in rank.stderr.readline()
        count = len(markers(traces))
        wait_for(lambda: len(markers(traces)) > count + 400, pause=PAUSE)
        assert {marker["Name"] for marker in markers(traces)} == {"forward", ""}
        switch_file.write_text('{"checkpoint": "ON", "Later": 1}', encoding="utf-16")
        wait_for(
            lambda: any(marker["Name"] == "save_checkpoint" for marker in markers(traces)),
            pause=PAUSE,
        )
        _, errors = rank.communicate("")
    assert rank.returncode == 0
    assert errors == ""


def test_a_deleted_job_stays_deleted_while_its_ranks_run_on(stack, client, name):
    with ranks(stack, client, name) as (rank,):
        client.delete_job(name)
        finish(rank)
    with pytest.raises(NotFoundError):
        client.job(name)


def test_threads_forks_and_a_running_loop(stack, client, job):
    client.trace_on(job, "FP")
    _, errors = run_program(
        stack,
        job,
        """
        import asyncio, multiprocessing, os, sys, threading, warnings, trimtab
        warnings.filterwarnings("ignore", message=".*fork.*")

        def passes():
            for _ in range(500):
                with job.forward():
                    pass

        def loader_worker():
            with job.step():
                passes()

        async def main():
            global job
            job = trimtab.init()
            assert trimtab.init() is job
            async with trimtab.AsyncClient() as client:
                while True:
                    await asyncio.sleep(0.02)
                    if (await client.trace_status(job.name)).delivery == "applied":
                        break
            threads = [threading.Thread(target=passes) for _ in range(4)]
            workers = [multiprocessing.get_context("fork").Process(target=loader_worker)]
            with job.step():
                for each in (*threads, *workers):
                    each.start()
                for each in (*threads, *workers):
                    each.join()
            assert workers[0].exitcode == 0

        asyncio.run(main())
        if (child := os.fork()) == 0:
            loader_worker()
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
        with job.step():
            pass
        """,
    )
    assert errors == ""
    assert [step.number for step in client.steps(job)] == [1, 2]
    spans = list(client.spans(job))
    assert (len(spans), len({span.thread for span in spans})) == (2000, 4)
    assert client.job(job).state == "succeeded"


def test_a_crash_is_recorded_and_the_exception_is_the_programs_own(stack, client, name):
    source = """
        import trimtab
        job = trimtab.init()
        with job.step(41):
            pass
        with job.step(), job.forward():
            raise KeyError("mine")
    """
    _, errors = run_program(stack, name, source, status=1)
    assert errors.endswith("KeyError: 'mine'\n")
    found = client.job(name)
    assert found.state == "failed"
    assert found.run.usage[0].memory_peak_bytes > 10 * 2**20
    assert [step.number for step in client.steps(name)] == [41, 42]


def test_forked_workers_that_each_join_are_one_run(stack, client, name):
    source = """
        import multiprocessing, trimtab

        def work(rank):
            job = trimtab.init(rank=rank, world_size=3)
            with job.step():
                together.wait()

        fork = multiprocessing.get_context("fork")
        together = fork.Barrier(3)
        for rank in range(3):
            fork.Process(target=work, args=(rank,)).start()
    """
    _, errors = run_program(stack, name, source)
    (run,) = client.runs(name)
    assert run.state == "succeeded", errors
    assert sorted(step.rank for step in client.steps(name)) == [0, 1, 2]


def test_a_bad_variable_is_a_warning_and_random_numbers_are_untouched(stack, name):
    source = """
        import random, trimtab
        random.seed(1)
        with trimtab.init() as job, job.step():
            pass
        print(random.random())
    """
    output, errors = run_program(stack, name, source, RANK="first")
    assert "RANK: 'first' must be a whole number" in errors
    assert output == run_program(stack, name, source)[0] == "0.13436424411240122\n"


def test_two_launchers_with_skewed_clocks_form_one_run_that_lines_up(stack, client, name, tmp_path):
    """Each launcher and its rank get a wall clock and a monotonic clock of their own."""

    def launcher(rank, skew):
        folder = tmp_path / str(rank)
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(
            "import time\n"
            "def shift(name, by):\n"
            "    real = getattr(time, name)\n"
            "    setattr(time, name, lambda: real() + by)\n"
            f"shift('time', {skew}); shift('time_ns', {skew} * 10**9)\n"
            f"shift('perf_counter_ns', {abs(skew)} * 3 * 10**9)\n"
        )
        env = {"PYTHONPATH": str(folder), "TRIMTAB_RUN_ID": name, "RANK": str(rank)}
        return stack.spawn(TRIMTAB, "run", "--name", name, "--", *TRAINER, env=env)

    with launcher(0, -3600) as behind, launcher(1, 86400) as ahead:
        wait_until_connected(client, name, 2)
        wait_for_steps(client, name)
        before_ns = time.time_ns()
        client.trace_on(name, "Step", steps=3)
        wait_for(lambda: len(list(client.spans(name))) == 6)
        after_ns = time.time_ns()
        finish(behind)
        assert client.job(name).state == "running"
        finish(ahead)
    (run,) = client.runs(name)
    assert (run.state, run.progress.ranks, run.usage[0].count) == ("succeeded", 2, 2)
    slack_ns = 10**8
    assert all(before_ns - slack_ns < span.start_ns < after_ns for span in client.spans(name))


def test_a_second_job_in_one_process_is_the_latest_run(stack, client, name):
    source = """
        import trimtab
        for _ in range(4):
            with trimtab.init() as job:
                print(job.run_id)
    """
    ids = run_program(stack, name, source)[0].split()
    assert [run.id for run in client.runs(name)] == ids[::-1]
    assert client.job(name).id == ids[-1]


async def test_a_last_report_that_is_refused_does_not_cost_the_run_its_outcome(
    stack, client, name, monkeypatch
):
    def fill(report):
        report.batch.steps.number.append(1)
        return False

    monkeypatch.setenv("TRIMTAB_HOME", str(stack.home))
    member = api.Member(str(uuid.uuid4()), owner=True)
    reporter = Reporter(api.JoinRequest(name, member.id, member), fill, time.perf_counter_ns())
    await reporter.leave(3, seconds=30)
    reporter.link.close()
    assert (reporter.refused_rows, client.job(name).run.exit_code) == (1, 3)
