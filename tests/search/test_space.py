import random
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trimtab.errors import InvalidInputError
from trimtab_core.terms import parse_limit, parse_parameter, switches, typed_values
from trimtab_protos.trimtab.optimizer.v1 import Parameter
from trimtab_search.space import Space
from trimtab_search.studies.codings import by_order, by_value


def space_of(**params):
    return Space([parse_parameter(name, text) for name, text in params.items()])


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("16, 32,64", "16 32 64"),
        ("1..4", "1 2 3 4"),
        ("-2..2:2", "-2 0 2"),
        ("0.1..0.3:0.1", "0.1 0.2 0.3"),
        ("1..2:0.25", "1 1.25 1.5 1.75 2"),
        ("100..106:5", "100 105"),
        ("3..3", "3"),
        ("a,b,a", "a b"),
        (r"1\,2,3", "1,2 3"),
        ("[8,8],[16,[1,2]]", "[8,8] [16,[1,2]]"),
        (r"[8\,8],[4]", "[8,8] [4]"),
        ('{"a":1,"b":"},"},(1,2)', '{"a":1,"b":"},"} (1,2)'),
        ("'0,1','2'", "0,1 2"),
        ("it's,l'eau", "it's l'eau"),
        ("1:2,1:4", "1:2 1:4"),
        ("1e-5", "1e-5"),
        ("cuda:0", "cuda:0"),
        ("v1.2.3,main..HEAD", "v1.2.3 main..HEAD"),
        ("../a,../b", "../a ../b"),
        ("9007199254740993..9007199254740994", "9007199254740993 9007199254740994"),
    ],
)
def test_values_are_exact(text, values):
    assert [row["x"] for row in space_of(x=text).grid(as_morphling=False)] == values.split()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("8..1", "min 8 exceeds max 1"),
        ("1..8:0", "above 0"),
        ("0..1:log", "log range"),
        ("1..", "neither a list"),
        ("1...8", "neither a list"),
        ("1..8:fast", "neither a list"),
        ("1,,2", "neither a list"),
        ("", "neither a list"),
        ("16,32,", "on/off flag"),
        ("512Mi..2Gi", "unit"),
        ("1..4Gi", "unit"),
        ("0.5s..2s:0.5s", "unit"),
        ("--batch=1..8", "range"),
        ("01..12", "pads nothing"),
        ("1,2,...,8", "neither a list"),
        ("1,000,10,000", "digits in groups"),
        ("[1,2],[3,4", "never closed"),
        *((text, "neither a list") for text in ("2:10:2", "1-8", "16 32", "{1..8}", "[16,32]")),
        *((text, "one value") for text in ("range(1,5)", "1e-5:1e-1:log", "1Gi-4Gi", "1;2")),
        ("0..1e999", "not a number"),
        ("0..1e20:1e-9", "too fine"),
    ],
)
def test_a_bad_parameter_is_refused_by_name(text, cause):
    with pytest.raises(InvalidInputError, match=f"param x: .*{cause}"):
        space_of(x=text)


def test_a_flag_beside_nothing_is_a_switch():
    parameters = [parse_parameter("fast", ",--fast"), Parameter("suffix", ["", "-1", "b"])]
    assert (parameters[0].choices, switches(parameters)) == (["", "--fast"], {"fast"})


def test_a_limit_may_name_a_label():
    assert parse_limit(" P99 TTFT (ms) <= 5", "limit").metric == "P99 TTFT (ms)"


@pytest.mark.parametrize("text", ["p99<=fast", "p99", "p99=5", "<=5", "p99<=1e999"])
def test_a_bad_limit_is_refused(text):
    with pytest.raises(InvalidInputError, match="limit: "):
        parse_limit(text, "limit")


def test_json_has_numbers_only_where_nothing_is_lost():
    values = {"a": "16", "b": "0.5", "c": "1e-4", "d": "007", "e": "2Gi", "f": "1" * 20}
    assert typed_values("Tune", values) == {**values, "a": 16, "b": 0.5, "c": 1e-4}
    assert typed_values("ProfilingExperiment", values) == values


def test_random_draws_spend_a_space_without_a_repeat():
    space, taken, rng = space_of(x="1..30", y="1..40:log"), set(), random.Random(0)
    for values in space.draws(rng, taken):
        assert space.key(values) not in taken
        taken.add(space.key(values))
    assert len(taken) == 1200


def test_a_grid_too_large_to_list_is_not_listed():
    space = space_of(**dict.fromkeys("abcdefghij", "1..1000"))
    assert space.size == 10**30
    assert next(space.grid(as_morphling=True)) == dict.fromkeys("abcdefghij", "1")
    assert space.holds(next(space.draws(random.Random(0), set())))


@pytest.mark.parametrize(
    ("text", "order"),
    [
        ("2Gi,512Mi,1Gi", "512Mi 1Gi 2Gi"),
        ("--batch=16,--batch=2", "--batch=2 --batch=16"),
        ("--a=1,--b=2", ""),
        ("1,1.0", ""),
        ("1,auto", ""),
    ],
)
def test_amounts_are_ordered_for_the_sampler(text, order):
    assert list(space_of(x=text).dimensions["x"].by_magnitude.values()) == order.split()


@given(
    low=st.decimals(-1000, 1000, places=3),
    width=st.decimals(Decimal("0.001"), 1000, places=3),
    step=st.sampled_from(["", ":0.001", ":0.25", ":3"]),
    seed=st.integers(0, 100),
    coding=st.sampled_from([by_value, by_order]),
)
def test_every_value_survives_the_trip_through_optuna(low, width, step, seed, coding):
    dimension = space_of(x=f"{low}..{low + width}{step}").dimensions["x"]
    text, axis = dimension.draw(random.Random(seed)), coding(dimension)
    assert dimension.find(text) == text
    assert axis.decode(axis.encode(text)) == text
