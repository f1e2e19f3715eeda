"""What a search with a server, rules or a price decides, without any process."""

import random
import shlex
from datetime import UTC, datetime, timedelta
from itertools import groupby

import pytest

from tests.support.searching import experiment_of, search
from trimtab.errors import InvalidInputError
from trimtab_core.terms import format_limit, parse_command
from trimtab_optimizer.secrets.marks import Secrets, withhold
from trimtab_optimizer.tuning.decisions import commands, confirmation, endings, prices, serving
from trimtab_optimizer.tuning.decisions.search_plan import SearchPlan
from trimtab_protos.trimtab.optimizer import v1 as api
from trimtab_search.algorithms import NAMES

LOAD = "trimtab load http://127.0.0.1:{port} --api openai --concurrency 4"


def served(server="s {port} {a}", client="c {port}", params=None, **fields):
    command = api.Command(shlex.split(client), server=api.Server(parse_command(server, "serve")))
    return experiment_of(params or {"a": "1,2"}, command=command, **fields)


def workload(experiment, **values):
    return SearchPlan(api.Caller(), None).workload(experiment, api.Trial(number=1, values=values))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"server": "''"}, "serve: it is empty"),
        ({"server": "s {a}"}, "serve: it has no {port}"),
        ({"server": "s {a} --port {Port}"}, "write {port}"),
        ({"server": "s {port} {a} > log"}, "no shell is involved"),
        ({"server": "s {port} {a} $MODEL"}, "no shell is involved"),
        ({"client": "c http://localhost:8000"}, "would load localhost:8000"),
        ({"params": {"a": "1", "port": "1,2"}}, "param port:"),
        ({"maximize": ["y_per_price"]}, "y_per_price needs one"),
        ({"price": "a - 1"}, "is 0 for a=1"),
        ({"price": "$3"}, "price: in '$3'"),
        ({"where": ["a > 1"], "baseline": {"a": "1"}}, "baseline: it breaks the rule 'a > 1'"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(fields, cause):
    with pytest.raises(InvalidInputError) as raised:
        commands.check_command(served(**fields).spec)
    assert cause in str(raised.value)


def test_a_servers_command_is_read_as_a_shell_would():
    words = parse_command('A=1 s \\\n  --json \'{"a": "b;c"}\'', "serve")
    assert words == ["env", "A=1", "s", "--json", '{"a": "b;c"}']


def test_a_variable_is_the_servers_unless_it_is_plainly_the_clients():
    values = {"a": "1", "OMP": "2", "TRIMTAB_LOAD_RATE": "3", "n": "4", "c": "5"}
    found = workload(served(client="sh -c 'c {port} ${n} {c}'", params=values), **values)
    assert found.server.container.variables == [("OMP", "2")]
    assert [name for name, _ in found.main.containers[0].variables] == [
        "OMP",
        "TRIMTAB_LOAD_RATE",
        "n",
    ]


@pytest.mark.parametrize(
    ("client", "fields", "expected"),
    [
        (
            LOAD,
            {},
            {"PERCENTILE": "95", "TTFT_LIMIT": "1000ms", "STOP_EARLY": "1", "MAX_ERROR_RATE": "1"},
        ),
        (f"{LOAD} --max-error-rate 0.1", {}, {}),
        (LOAD, {"finish_hopeless": True}, {}),
        (LOAD, {"baseline": {"a": "1"}}, {}),
        (LOAD, {"maximize": ["goodput_qps"]}, {}),
        (f"{LOAD} --itl-limit 5ms", {}, {}),
        ("trimtab load http://127.0.0.1:{port} --api openai", {}, {}),
    ],
)
def test_a_fixed_load_is_told_when_a_limit_is_beyond_saving(client, fields, expected):
    found = workload(served(client=client, limits=["ttft_p95_ms<=500"], **fields), a="1")
    assert dict(found.main.containers[0].variables) == {
        f"TRIMTAB_LOAD_{name}": value for name, value in expected.items()
    }


@pytest.mark.parametrize(
    ("client", "fields", "added"),
    [
        (LOAD, {}, ["error_rate<=0.01"]),
        ("trimtab load http://127.0.0.1:{port} --rate 5", {}, ["error_rate<=0.01"]),
        (f"{LOAD} --ttft-limit=1s", {}, ["within_limit>=1"]),
        (LOAD, {"params": {"a": "1", "TRIMTAB_LOAD_MAX_ERROR_RATE": "0.2"}}, ["within_limit>=1"]),
        (f"{LOAD} --ttft-limit 1s", {"maximize": ["goodput_qps"]}, ["error_rate<=0.01"]),
        (f"{LOAD} --max-error-rate 0.2", {"maximize": ["goodput_qps"]}, []),
        (LOAD, {"limits": ["errors<=10"]}, []),
        ("c {port}", {}, []),
    ],
)
def test_a_winner_must_meet_the_terms_of_its_load(client, fields, added):
    spec = served(client=client, **fields).spec
    assert len(serving.add_implied_limit(spec)) == len(added)
    assert list(map(format_limit, spec.limits)) == [*fields.get("limits", []), *added]


def test_masking_changes_a_rule_only_where_it_has_a_secret():
    params = {"max_tokens": "1,2", "api_key": "hunter2hunter2,swordfish99"}
    rules = ["max_tokens==2 or max_tokens>=1", "api_key != 'swordfish99'"]
    masked, _ = withhold(served(params=params, where=rules), Secrets())
    assert masked.spec.where == [rules[0], f"api_key != '{masked.spec.parameters[1].choices[1]}'"]


def test_a_price_may_depend_on_the_parameters():
    params = {"gpu": "l4,h100", "n": "1,2"}
    spec = served(
        params=params, price="n * (3 if gpu == 'h100' else 0.5)", maximize=["y_per_price"]
    ).spec
    assert prices.measured_metrics(spec) == ["y"]
    found = prices.priced_metrics(spec, {"gpu": "h100", "n": "2"}, {"y": 30})
    assert found == {"price": 6, "y_per_price": 5}


@pytest.mark.parametrize("algorithm", ["grid", "random", "BayesianOpt"])
async def test_a_search_of_everything_starts_each_server_once(algorithm):
    params = {"load": "1..3", "a": "1..3"}
    experiment = served(client="c {load}", params=params, algorithm=algorithm, where=["load >= a"])
    await search(experiment, lambda load, a: {"y": int(load) * int(a)})
    assert len(experiment.trials) == 6
    assert len([*groupby(trial.values["a"] for trial in experiment.trials)]) == 3


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", NAMES)
async def test_every_algorithm_tries_what_the_rules_leave_and_nothing_else(algorithm):
    params = {"a": "1..4096", "b": "1..4096"}
    experiment = experiment_of(params, where=["a * b == 1024"], algorithm=algorithm, parallel=2)
    assert experiment.spec.max_trials == 11
    await search(experiment, lambda a, b: {"y": int(a) - int(b)}, restart_at=5)
    assert sorted(int(t.values["a"]) for t in experiment.trials) == [2**n for n in range(11)]
    assert (experiment.reason, experiment.best.values["b"]) == ("SpaceSpent", "1")


@pytest.mark.parametrize("finish_hopeless", [False, True])
async def test_only_a_clear_loser_is_not_repeated_in_full(finish_hopeless):
    rng, truth = random.Random(0), {"1": 100, "2": 100, "3": 100, "4": 99, "5": 50, "6": 50}
    # One freak run of the last must not count against it.
    freaks = {"6": iter([0])}
    experiment = experiment_of(
        {"x": "1..6"},
        algorithm="grid",
        repeats=5,
        confirmations=0,
        command=api.Command(["c"]),
        finish_hopeless=finish_hopeless,
    )

    def measure(x):
        return {"y": next(freaks[x], 200) if x in freaks else rng.gauss(truth[x], 2)}

    await search(experiment, measure)
    runs = [len(trial.runs) for trial in experiment.trials]
    assert runs == [5, 5, 5, 5, 5 if finish_hopeless else 2, 5]
    assert experiment.best.values == {"x": "6"}


async def test_a_limit_that_is_beyond_saving_ends_the_repeats_and_a_near_miss_does_not():
    fields = {"algorithm": "grid", "repeats": 3, "confirmations": 0, "command": api.Command(["c"])}
    experiment = experiment_of({"x": "9,15,70"}, limits=["ms<=10"], **fields)
    await search(experiment, lambda x: {"y": 1, "ms": int(x)})
    assert [len(trial.runs) for trial in experiment.trials] == [3, 3, 1]


def test_the_time_kept_for_confirming_counts_the_servers_starts():
    now, runs = datetime.now(UTC), [api.Measurement(seconds=10)]
    trials = [api.Trial(created_at=now, started_at=now + timedelta(seconds=90), runs=runs)] * 2
    with_server = confirmation.seconds_needed(served().spec, trials)
    without = confirmation.seconds_needed(experiment_of({"a": "1,2"}).spec, trials)
    assert with_server == pytest.approx(10 * without, rel=0.05)


@pytest.mark.parametrize(("reason", "gives_up"), [("Error", True), ("ServiceCrashed", False)])
def test_a_search_gives_up_on_a_broken_client_but_not_on_servers_that_fail(reason, gives_up):
    failed = [api.Trial(state="failed", reason=reason, message="status 2")] * 5
    assert bool(endings.reason_to_abort(served(params={"a": "1..9"}).spec, failed)) == gives_up
