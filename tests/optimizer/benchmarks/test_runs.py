"""Benchmarks on the running suite."""

import csv
import io
import json
import os
import shutil
from functools import partial

import pymongo
import pytest
import yaml

from tests.manifests.cpe.manifests import benchmark, items, job_spec, operator
from tests.support import ROOT
from tests.support.stack import TRIMTAB
from tests.support.waiting import wait_for
from trimtab.errors import AlreadyExistsError, InvalidInputError, NotFoundError, WrongStateError

EXAMPLE = ROOT / "examples/benchmarks/sysbench.yaml"


def run(client, file, **options):
    (ended,) = client.apply(file, wait=True, **options)
    return ended


def test_a_matrix_gives_upstreams_status_with_means_and_intervals(cli, client, name, tmp_path):
    # Configuration 1 has the best single run, and configuration 2 the best mean.
    script = (
        "case {{.c}}$(TRIMTAB_REPETITION) in 10) v=9;; 1*) v=1;; *) v=5;; esac; "
        f"echo {{{{.size}}}}{{{{.c}}}} >> {tmp_path}/order; echo score=$((v * {{{{.size}}}})) n=3"
    )
    iteration = {"iterations": items(size=[1, 2]), "configurations": items(c=[1, 2])}
    file = tmp_path / "b.yaml"
    file.write_bytes(
        benchmark(name, script, iteration={**iteration, "sequential": True}, repetition=3)
    )
    shown = json.loads(cli("apply", "-f", file, "--wait", "--json").stdout)
    assert shown["state"] == "succeeded"
    assert shown["best"]["values"] == {"size": "2", "c": "2"}
    assert shown["best"]["metrics"] == {"score": 10}
    planned = json.loads(cli("plan", "-f", file, "--json").stdout)[0]["runs"]
    assert {t["name"] for t in shown["trials"]} == {f"test/{each['name']}" for each in planned}
    forwards = ["11", "21", "12", "22"]
    assert (tmp_path / "order").read_text().split() == forwards + forwards[::-1] + forwards

    status = yaml.safe_load(cli("get", "benchmark", name, "-o", "yaml").stdout)["status"]
    assert (status["jobCompleted"], len(status["hash"]), status["builds"]) == ("12/12", 12, [])
    assert shown["bestResults"] == status["bestResults"]
    best = [
        (b["scenarioID"], b["configurations"], b["performanceValue"]) for b in shown["bestResults"]
    ]
    assert best == [("size=1", {"c": "2"}, "5.000000"), ("size=2", {"c": "2"}, "10.000000")]
    first = status["results"][0]
    assert (first["build"], first["configID"], first["scenarios"]) == ("init", "c=1", {"size": "1"})
    assert list(map(float, first["confidenceInterval"])) == pytest.approx([-7.807, 15.14], 1e-3)
    repetition = first["repetitions"][0]
    assert (repetition["run"], repetition["job"]) == ("0", planned[0]["name"])
    assert json.loads(repetition["parseResult"]) == {"score": 9, "n": 3}

    job = client.resource(f"test/{repetition['job']}")
    assert (job["kind"], job["metadata"]["labels"]) == ("Job", planned[0]["labels"])
    assert cli("logs", f"test/{repetition['job']}").stdout == "score=9 n=3\n"
    assert "best" in cli("get", "benchmark", name).stdout
    assert name in cli("get", "benchmarks").stdout
    assert name not in cli("get", "experiments").stdout
    rows = list(csv.DictReader(io.StringIO(cli("export", name).stdout)))
    assert [(row["build"], row["param_c"], row["metric_score"]) for row in rows[:1]] == [
        ("init", "1", "9.0")
    ]


def test_a_hanging_job_stalls_nothing_and_runs_again_on_a_resume(client, name, tmp_path):
    client.apply(benchmark(f"{name}-alone", "sleep 600", trimtab={"jobTimeout": "1s"}))
    # The job keeps its limit on a resume, so the limit leaves a busy machine time for an `echo`.
    spec = job_spec(
        f"echo score={{{{len .c}}}}; test {{{{.c}}}} = working -o -e {tmp_path}/fixed || sleep 600",
        activeDeadlineSeconds='{{if eq .c "hang"}}10{{else}}600{{end}}',
    )
    iteration = {"configurations": items(c=["hang", "working"])}
    iteration |= {"sequential": True, "minimize": True}
    ended = run(client, benchmark(name, benchmarkSpec=spec, iteration=iteration))
    assert (ended.state, ended.reason) == ("failed", "JobsFailed")
    assert [trial.reason for trial in ended.trials] == ["DeadlineExceeded", "Completed"]
    assert [(r.config_id, r.best) for r in client.benchmark_results(name)] == [("c=working", True)]
    (alone,) = client.wait_for_experiment(f"{name}-alone").trials
    assert (alone.reason, "jobTimeout" in alone.message) == ("DeadlineExceeded", True)

    (tmp_path / "fixed").touch()
    client.resume_experiment(name)
    again = client.wait_for_experiment(name)
    assert (again.state, again.best.values) == ("succeeded", {"c": "hang"})
    assert again.trials[1] == ended.trials[1]


def test_failing_and_silent_jobs_never_win_and_run_again_on_a_resume(client, name, tmp_path):
    script = (
        f"test -e {tmp_path}/fixed || case {{{{.c}}}} in crash) exit 3;; silent) exit 0;; esac; "
        "echo score={{len .c}}"
    )
    iteration = {"configurations": items(c=["crash", "silent", "working"])}
    iteration |= {"sequential": True, "minimize": True}
    ended = run(client, benchmark(name, script, iteration=iteration))
    assert (ended.state, ended.reason) == ("failed", "JobsFailed")
    assert [trial.reason for trial in ended.trials] == ["Error", "NoResult", "Completed"]
    assert [(r.config_id, r.best) for r in client.benchmark_results(name)] == [("c=working", True)]

    (tmp_path / "fixed").touch()
    client.resume_experiment(name)
    again = client.wait_for_experiment(name)
    assert (again.state, again.best.values) == ("succeeded", {"c": "crash"})
    assert again.trials[2] == ended.trials[2]
    with pytest.raises(WrongStateError, match="has run every job"):
        client.resume_experiment(name)


def test_a_failed_job_that_runs_again_is_reported_while_others_run(stack, client, name, tmp_path):
    script = (
        f"cd {tmp_path}; test -e fixed || exit 3; "
        "until test {{.v}} != 3 -o -e go; do sleep 0.05; done; echo score={{.v}}"
    )
    matrix = partial(
        benchmark, name, script, iteration={"iterations": items(v="123"), "sequential": True}
    )
    assert run(client, matrix()).counts.failed == 3
    (tmp_path / "fixed").touch()
    # The edit makes the failed jobs due, and the interval holds them back until they are watched.
    client.apply(matrix(trimtab={"jobTimeout": "5m"}, interval=600))
    progress = tmp_path / "progress"
    with (
        progress.open("w") as errors,
        stack.spawn(TRIMTAB, "resume", name, "--wait", stderr=errors) as resume,
    ):
        wait_for(lambda: "[3/3] v=3 build=init run=0  Error" in progress.read_text())
        client.apply(matrix(trimtab={"jobTimeout": "5m"}))
        wait_for(lambda: "[2/3] v=2 build=init run=0  score=2" in progress.read_text())
        (tmp_path / "go").touch()
        assert resume.wait() == 0


def test_only_the_attempt_that_succeeds_is_parsed(client, name, tmp_path):
    script = f"if mkdir {tmp_path}/once 2>&-; then echo early=1; exit 1; fi; echo score=2"
    ended = run(client, benchmark(name, benchmarkSpec=job_spec(script, backoffLimit=1)))
    assert ended.trials[0].metrics == {"score": 2}


def test_jobs_that_are_not_sequential_run_at_once(client, name, tmp_path):
    script = (
        f"cd {tmp_path}; touch {{{{.i}}}}; "
        "until test -e a -a -e b -a -e c; do sleep 0.05; done; echo score=1"
    )
    spec = job_spec(script, activeDeadlineSeconds=60)
    iteration = {"iterations": items(i="abc")}
    file = benchmark(name, benchmarkSpec=spec, iteration=iteration, interval=600)
    assert run(client, file).state == "succeeded"


def test_the_interval_parts_jobs_and_holds_up_no_other_benchmark(client, name):
    client.apply(benchmark(f"{name}-slow", repetition=2, interval=600))
    wait_for(lambda: client.experiment(f"{name}-slow").counts.succeeded)
    first, second = run(client, benchmark(name, repetition=2, interval=1)).trials
    assert (second.started_at - first.ended_at).total_seconds() >= 1
    assert len(client.experiment(f"{name}-slow").trials) == 1
    assert client.stop_experiment(f"{name}-slow").state == "stopped"


def test_an_edit_runs_only_the_jobs_that_are_new_or_changed(cli, client, name, tmp_path):
    script = f"echo {{{{.v}}}}$(TRIMTAB_REPETITION) >> {tmp_path}/ran; echo score=1"

    def ran(values, repetition, script=script):
        (tmp_path / "ran").write_text("")
        iteration = {"iterations": items(v=values)}
        run(client, benchmark(name, script, iteration=iteration, repetition=repetition))
        return sorted((tmp_path / "ran").read_text().split())

    assert ran("ab", 1) == ["a0", "b0"]
    assert ran("ab", 1) == []
    assert ran("cab", 2) == ["a1", "b1", "c0", "c1"]
    assert ran("cd", 1, f"{script}0") == ["c0", "d0"]
    assert [each.values for each in client.benchmark_results(name)] == [[10], [10]]
    assert client.resource(name)["status"]["jobCompleted"] == "2/2"
    assert "with 2 of 2 jobs done.\nLeft out: 6 jobs" in cli("get", "benchmark", name).stdout
    rows = csv.DictReader(io.StringIO(cli("export", name).stdout))
    assert "".join(row["outdated"] for row in rows) == "11111100"
    assert cli("get", "trials", name).stdout.count("outdated") == 6
    first = client.experiment(name).trials[0]
    assert (first.metrics, "spec" in client.resource(first.name)) == ({"score": 1}, False)


def test_a_job_that_an_edit_overtakes_gives_no_result(client, name, tmp_path):
    wait = f"until test -e {tmp_path}/go; do sleep 0.05; done"
    client.apply(benchmark(name, f"{wait}; echo score=1"))
    wait_for(lambda: client.experiment(name).counts.running)
    client.apply(benchmark(name, "echo score=2"))
    (tmp_path / "go").touch()
    assert client.wait_for_experiment(name).state == "succeeded"
    assert [each.values for each in client.benchmark_results(name)] == [[2]]


def test_parsing_again_brings_back_the_builds_that_another_parser_outdated(client, name):
    script = "echo score=1 p99=$(TRIMTAB_BUILD)"
    run(client, benchmark(name, script), builds=["5"])
    client.announce_builds(name, "6", wait=True)
    run(client, benchmark(name, script, parserKey="pairs:p99"))
    assert [each.values for each in client.benchmark_results(name)] == [[6]]
    client.reparse(name)
    assert [each.values for each in client.benchmark_results(name)] == [[5], [6]]


def test_a_run_that_its_tool_calls_invalid_never_wins(client, name):
    script = (
        r"printf 'MLPerf Results Summary\nSamples per second: {{ index .c 0 }}\n"
        r"Result is : {{ index .c 1 }}\n'"
    )
    iteration = {"configurations": items(c=["10;VALID", "99;INVALID"])}
    ended = run(client, benchmark(name, script, iteration=iteration, parserKey="mlperf"))
    assert (ended.state, ended.trials[1].reason) == ("failed", "RunInvalid")
    assert [each.mean for each in client.benchmark_results(name)] == [10]
    assert "RunInvalid" in client.compare(name, threshold=0.05).gaps[0]


def test_parsing_again_withdraws_a_result_that_turns_out_invalid(client, name):
    script = r"printf 'CPU speed:\nevents per second: 99\nFATAL: a thread died\n'"
    ended = run(client, benchmark(name, script, parserKey=r"regex:second: (?P<rate>\d+)"))
    assert ended.best.metrics == {"rate": 99}
    assert "does not count" in client.reparse(name, "sysbench").problems[ended.trials[0].name]
    assert (client.experiment(name).state, client.benchmark_results(name)) == ("failed", [])


def test_a_pause_and_a_killed_service_lose_and_repeat_nothing(stack, cli, client, name, tmp_path):
    script = (
        f"cd {tmp_path}; until test -e go{{{{.v}}}}; do sleep 0.05; done; "
        "echo {{.v}} >> finished; echo score={{.v}}"
    )
    client.apply(
        benchmark(name, script, iteration={"iterations": items(v="123"), "sequential": True})
    )
    wait_for(lambda: client.experiment(name).counts.running)
    cli("pause", "benchmark", name)
    (tmp_path / "go1").touch()
    wait_for(lambda: client.experiment(name).counts.succeeded)
    assert len(client.experiment(name).trials) == 1
    cli("resume", name)
    wait_for(lambda: client.experiment(name).counts.running)
    stack.kill("optimizer-service")
    (tmp_path / "go2").touch()
    (tmp_path / "go3").touch()
    assert client.wait_for_experiment(name).state == "succeeded"
    assert (tmp_path / "finished").read_text().split() == ["1", "2", "3"]


def test_without_a_parser_no_result_is_recorded_until_the_logs_are_parsed(cli, client, name):
    ended = run(client, benchmark(name, "echo score=4 p99=7", parserKey=""))
    assert (ended.state, client.benchmark_results(name)) == ("succeeded", [])
    cli("reparse", name, "--parser", "pairs:p99")
    assert [(r.key, r.mean) for r in client.benchmark_results(name)] == [("p99", 7)]
    with pytest.raises(InvalidInputError, match="nothing has changed"):
        client.reparse(name, "sysbench")
    assert client.resource(name)["spec"]["parserKey"] == "pairs:p99"


def test_parsing_again_repairs_jobs_that_had_the_wrong_parser(client, name):
    assert run(client, benchmark(name, "echo took 2.5 s", repetition=2)).state == "failed"
    assert client.reparse(name, r"regex:took (?P<seconds>\S+)").parsed == 2
    repaired = client.experiment(name)
    assert (repaired.state, repaired.best.metrics) == ("succeeded", {"seconds": 2.5})


def test_deleting_removes_the_jobs_and_their_raw_logs(stack, cli, client, name):
    (trial,) = run(client, benchmark(name)).trials
    short, job = name.removeprefix("test/"), trial.name.removeprefix("test/")
    log = stack.home / "raw-logs" / short / "local" / job / f"{trial.benchmark.pod}.log"
    assert log.read_text() == "score=1\n"
    cli("delete", "benchmark", name)
    assert not (stack.home / "raw-logs" / short).exists()
    with pytest.raises(NotFoundError):
        client.trial(trial.name)


def test_an_operator_is_stored_and_its_password_is_not(stack, cli, client, name, tmp_path):
    helm = {"entity": "e", "repoName": "r", "url": "https://charts.invalid", "password": "hunter2"}
    (file := tmp_path / "o.yaml").write_bytes(
        operator(name, adaptor="mpi", deploySpec={"helm": helm})
    )
    outputs = [
        cli("apply", "-f", file, "--json", "--wait").stdout,
        cli("get", "benchmarkoperator", name, "-o", "yaml").stdout,
        cli("get", "benchmarkoperators").stdout,
    ]
    assert all("MPIJob" in text and "hunter2" not in text for text in outputs)
    with pymongo.MongoClient(stack.mongo_url) as mongo:
        stored = mongo.trimtab.optimizer_operators.find_one(name)["data"]
    assert (b"charts.invalid" in stored, b"hunter2" in stored) == (True, False)
    reference = {"namespace": "test", "name": name.removeprefix("test/")}
    with pytest.raises(InvalidInputError, match="MPIJob objects, which only a cluster can run"):
        client.apply(benchmark(name, benchmarkOperator=reference))
    cli("delete", "benchmarkoperator", name)
    with pytest.raises(InvalidInputError, match="there is no BenchmarkOperator"):
        client.apply(benchmark(name, benchmarkOperator=reference))


def test_the_local_runner_refuses_node_tuning_and_nothing_in_the_file_starts(client, name):
    nodes = {"location": ".template.spec.nodeSelector", "values": ["default", "auto-tuned"]}
    tuned = benchmark(f"{name}-tuned", iteration={"nodeSelection": nodes})
    with pytest.raises(
        InvalidInputError, match="kernel settings, which only the Kubernetes runner"
    ):
        client.apply(benchmark(name) + b"---\n" + tuned)
    with pytest.raises(NotFoundError):
        client.experiment(name)


def test_a_matrix_is_refused_if_a_spec_is_no_job_or_if_no_job_could_start(client, name):
    def running(*programs):
        spec = "template: {spec: {containers: [{name: c, command: [{{.p}}]}]}}"
        iteration = {"iterations": items(p=programs)}
        return benchmark(name, benchmarkSpec=spec, iteration=iteration, parserKey="")

    with pytest.raises(InvalidInputError, match=r"containers\[0\]\.image: .*\(with p=\)"):
        client.apply(running("true", ""))
    with pytest.raises(InvalidInputError, match="not on the PATH"):
        client.apply(running("no-such-program"))
    ended = run(client, running("no-such-program", "true"))
    assert [trial.reason for trial in ended.trials] == ["StartError", "Completed"]


def test_a_misspelt_placeholder_starts_nothing(client, name):
    file = benchmark(name, "echo {{ .acess }}", iteration={"iterations": items(access="ab")})
    with pytest.raises(InvalidInputError, match=r"'acess'; did you mean \{\{ .access \}\}"):
        client.apply(file)


def test_a_benchmark_does_not_take_an_experiments_name(client, name):
    client.tune(["echo", "v={x}"], {"x": [1]}, maximize="v", name=name)
    with pytest.raises(AlreadyExistsError, match="is an experiment's"):
        client.apply(benchmark(name))


@pytest.mark.skipif(
    not shutil.which("sysbench") and os.environ.get("CI") != "true", reason="needs sysbench"
)
def test_the_example_runs_a_real_sysbench_matrix(client, name):
    document = yaml.safe_load(EXAMPLE.read_text().replace("--time=1", "--memory-total-size=32M"))
    document["metadata"] = {"namespace": "test", "name": name.removeprefix("test/")}
    document["spec"]["repetition"] = 2
    assert run(client, yaml.safe_dump(document)).state == "succeeded"
    results = client.benchmark_results(name)
    assert [len(each.values) for each in results] == [2] * 4
    assert all(each.key == "transfered_mib_per_sec" and each.mean > 0 for each in results)


def test_a_secret_in_the_spec_outdates_nothing(client, name):
    def file(values):
        script = "echo score={{ .v }} # --api-key=k3y-0f-a-benchmark"
        return benchmark(name, script, iteration={"iterations": items(v=values)})

    run(client, file("1"))
    ended = run(client, file("12"))
    assert (ended.state, len(ended.trials), ended.benchmark.outdated_jobs) == ("succeeded", 2, [])
