import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trimtab.errors import InvalidInputError
from trimtab_cli.load.histogram import Histogram
from trimtab_cli.load.search import RateSearch
from trimtab_cli.load.step import Limit, Step
from trimtab_cli.load.target import read_target
from trimtab_cli.load.trial import Trial


@given(st.lists(st.floats(1e-5, 100), min_size=1), st.integers(1, 100))
def test_a_percentile_is_close_and_never_too_low(values, percent):
    histogram = Histogram()
    for value in values:
        histogram.add(value)
    exact = sorted(values)[-(-percent * len(values) // 100) - 1]
    assert exact * (1 - 1e-12) <= histogram.percentile(percent) <= exact * 1.00201


def search_for(capacity, start, highest=1e6, stall_at=None):
    search, rates = RateSearch(start, lowest=1, highest=highest), []
    while (rate := search.next_rate()) is not None:
        passed = rate <= capacity and len(rates) != stall_at
        search.record(rate, passed=passed, throughput=min(rate, capacity))
        rates.append(rate)
        assert len(rates) < 60
    return search.best, rates


@given(st.floats(2, 50_000), st.floats(1, 2000), st.none() | st.integers(0, 20))
def test_the_search_finds_the_capacity_in_spite_of_one_stall(capacity, start, stall_at):
    best, _ = search_for(capacity, start, stall_at=stall_at)
    assert capacity / 1.041 <= best <= capacity


def test_the_search_keeps_within_its_bounds():
    best, rates = search_for(5000, start=10, highest=300)
    assert best == max(rates) == 300
    best, rates = search_for(0.1, start=10)
    assert (best, min(rates)) == (0, 1)


def simulated(rate, work, *, transit=0.0, delay=0.0):
    """One second of load on a server that takes one request at a time."""
    step, free = Step(rate, planned=rate, sent=rate), 0.0
    for number in range(rate):
        sent = number / rate + delay
        free = max(free, sent) + work
        step.record(number, sent, free + transit)
    return step


def test_a_growing_queue_fails_a_step_before_it_reaches_the_limit():
    step = simulated(120, work=0.01)
    assert Limit(seconds=1).breach(step) == "latency kept growing"
    assert step.qps == pytest.approx(100, rel=0.02)


def test_a_distant_server_is_not_mistaken_for_an_overloaded_one():
    step = simulated(90, work=0.01, transit=0.8)
    assert Limit(seconds=1).breach(step) == ""
    assert step.qps == 90
    assert Limit(seconds=0.5).breach(step) == "p99 is over the limit"


def test_scattered_latencies_are_not_mistaken_for_a_growing_queue():
    step = Step(2, planned=12, sent=12)
    for number, latency in enumerate([0.5, 3, 2, 2.5, 1, 1, 2, 3, 1.5, 2, 3, 1.2]):
        step.record(number, number / 2, number / 2 + latency)
    assert Limit(seconds=5).breach(step) == ""


def test_timeouts_count_in_the_percentiles_and_refusals_do_not():
    step = Step(1, planned=3, sent=3)
    step.record(0, 0, 0.5)
    step.record(1, 1, 1.001, "HTTP 503")
    step.record(2, 2, 7, "timeout", timed_out=True)
    assert step.latency.percentile(1) == pytest.approx(0.5, rel=0.01)
    assert step.latency.percentile(99) == 5
    assert Limit().breach(step) == "66.7% of the requests failed"


def test_the_client_takes_the_blame_only_for_its_own_delays():
    limit = Limit(seconds=0.05)
    assert "80 ms late" in limit.client_bottleneck(simulated(50, work=0.001, delay=0.08))
    overloaded = simulated(200, work=0.01)
    assert limit.client_bottleneck(overloaded) == ""
    overloaded.cpu = 0.97
    assert "97% of a core" in limit.client_bottleneck(overloaded)


def test_a_step_is_given_up_only_when_it_must_fail():
    step = Step(1000, planned=1000)
    assert not Limit(0.1, 99.9).is_out_of_reach(step, slow=1)
    assert Limit(0.1, 99.9).is_out_of_reach(step, slow=2)
    step.errors["HTTP 500"] = 11
    assert Limit(math.inf).is_out_of_reach(step, slow=0)


@pytest.mark.parametrize(
    ("given_url", "url"),
    [
        ("", "http://127.0.0.1:8500/"),
        ("/predict?a=1", "http://127.0.0.1:8500/predict?a=1"),
        ("localhost:81/x", "http://localhost:81/x"),
        ("https://[::1]/", "https://[::1]/"),
    ],
)
def test_the_url_is_completed(given_url, url):
    assert read_target(given_url, {"ServiceName": "127.0.0.1:8500"}).url == url


def test_a_target_is_shown_without_its_secrets():
    assert str(read_target("http://me:pw@localhost/x?key=k", {})) == "GET http://localhost/x"


@pytest.mark.parametrize(
    ("url", "options", "field"),
    [
        ("", {}, "URL"),
        ("ftp://localhost", {}, "URL"),
        ("http://localhost:99999", {}, "URL"),
        ("http://[::1", {}, "URL"),
        ("http://", {}, "URL"),
        ("localhost", {"method": "GET /"}, "--method"),
        ("localhost", {"headers": ["no colon"]}, "--header"),
        ("localhost", {"headers": ["A: b\r\nC: d"]}, "--header"),
        ("localhost", {"headers": ["Content-Length: 9"]}, "--header"),
        ("me:pw@localhost", {"headers": ["Authorization: x"]}, "--header"),
    ],
)
def test_a_bad_request_is_refused_by_its_option(url, options, field):
    with pytest.raises(InvalidInputError, match=f"^{field}: "):
        read_target(url, {}, **options)


def test_the_result_address_falls_back_on_morphlings():
    variables = {"TrialName": "t", "Namespace": "n", "DBNamespace": "system", "DBPort": "7"}
    assert Trial.find(variables) == Trial("n", "t", ("morphling-db-manager.system", 7))
    given_address = variables | {"TRIMTAB_RESULT_ADDR": "127.0.0.1:9"}
    assert Trial.find(given_address).result_address == ("127.0.0.1", 9)
    assert Trial.find({"TRIMTAB_RESULT_ADDR": "127.0.0.1:9"}) is None
