"""From a program's two streams to the winner, through the services."""

import json

GRID = ("tune", "--algorithm", "grid", "--confirm", "0")


def test_the_shorter_time_wins_in_any_unit_and_a_flag_may_be_absent(stack):
    script = (
        'printf "wait=1 ms" >&2; '
        'case "$#$1" in 0) echo "wait: 1.5 s";; 1--fast) echo "wait: 900 ms";; *) exit 3;; esac'
    )
    flags = ("--minimize", "wait", "--param", "fast=,--fast", "--baseline", "fast=")
    result = stack.json(*GRID, *flags, "--", "sh", "-c", script, "sh", "{fast}")
    assert [trial["metrics"] for trial in result["trials"]] == [{"wait": 1.5}, {"wait": 0.9}]
    assert result["best"]["values"] == {"fast": "--fast"}


def test_a_limit_in_no_certain_unit_leaves_no_winner(stack):
    flags = ("--maximize", "qps", "--limit", "wait<=950", "--param", "wait=2s,900ms", "--json")
    done = stack.cli(*GRID, *flags, "--", "echo", "qps=1 wait={wait}", status=1)
    assert json.loads(done.stdout)["reason"] == "UnitsDiffer"


def test_a_parser_reads_the_report_and_a_rejected_run_does_not_win(client):
    script = 'echo "Iterations/Sec : $0"; [ "$0" = 5 ] || echo "Errors detected"'
    result = client.tune(
        ["sh", "-c", script, "{rate}"],
        {"rate": [5, 9]},
        maximize="iterations_per_sec",
        parser="coremark",
        algorithm="grid",
        confirmations=0,
    )
    assert [trial.reason for trial in result.trials] == ["Completed", "RunInvalid"]
    assert result.best.metrics == {"iterations_per_sec": 5}
