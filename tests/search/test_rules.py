"""Rules that rule configurations out."""

import itertools
import math
import random

import pytest

from trimtab.errors import InvalidInputError
from trimtab_core.terms import parse_parameter
from trimtab_search.space import Space


def space_of(*rules, **params):
    return Space([parse_parameter(name, text) for name, text in params.items()], rules)


def keys(space):
    return [space.key(values) for values in space.grid(as_morphling=False)]


@pytest.mark.parametrize(
    "rule",
    [
        "a >= b",
        "-2 < a <= b < 4",
        "a * b == 4 or not a",
        "b != 0 and a % b == 0",
        "b != 0 and a // b < 0",
        "b != 0 and a / b >= 0.5",
        "a ** 2 + b ** 2 <= 9",
        "2 ** a > b",
        "abs(a - b) in (1, 3)",
        "a not in [1, 2] and max(a, b, 1) > min(a, 0) + 3",
        "(a if b > 0 else -a) > 1",
        "(a > 0) + (b > 0) == 1",
    ],
)
def test_a_rule_allows_what_python_would(rule):
    space, every = (
        space_of(rule, a="-5..6", b="-4..7"),
        itertools.product(range(-5, 7), range(-4, 8)),
    )
    expected = [(str(a), str(b)) for a, b in every if eval(rule, {"a": a, "b": b})]
    assert keys(space) == expected
    assert space.size == len(expected)
    taken, rng = set(), random.Random(0)
    for values in space.draws(rng, taken):
        taken.add(space.key(values))
    assert taken == set(expected)


@pytest.mark.parametrize(
    ("values", "rule", "left"),
    [
        ("512Mi,1Gi,2Gi", "x <= 1024Mi", ["512Mi", "1Gi"]),
        ("512Mi,1Gi,2Gi", "x > '1Gi'", ["2Gi"]),
        ("4096,8192", "x > 5k", ["8192"]),
        ("2s,500ms,1min", "x < 3s", ["500ms", "2s"]),
        ("0..1:0.1", "x + 0.2 == 0.3", ["0.1"]),
        ("fp16,bf16,int8", "x in ('fp16', \"int8\")", ["fp16", "int8"]),
        ("fp16,bf16", "x != fp16", ["bf16"]),
        ("true,false", "x == False", ["false"]),
        ("--eager,", "not x", [""]),
        ("auto,1,2", "x > 1 or x == 'auto'", ["auto", "2"]),
        ("1.1,1.10", "x == '1.10'", ["1.10"]),
        ("--n=1,--n=8", "x > 4", ["--n=8"]),
        ("-4,0,4,9", "x ** 0.5 >= 2 or x ** -1 > 5", ["4", "9"]),
        ("0,1", "1 / x > 0", ["1"]),
        ("1,9", "x ** x ** x ** x < 5", ["1"]),
    ],
)
def test_units_and_words_compare_as_people_mean_them(values, rule, left):
    assert [key for (key,) in keys(space_of(rule, x=values))] == left


def test_a_name_may_hold_a_dash():
    space = space_of("max-seqs - max >= 2", **{"max-seqs": "1..3", "max": "1,2"})
    assert keys(space) == [("3", "1")]


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("batc > 1", "did you mean batch?"),
        ("batch = 1", "write =="),
        ("batch > 1 && batch < 3", "write and"),
        ("{batch} > 1", "bare name"),
        ("batch > 1x", "1x is not a number"),
        ("batch >", "not a whole expression"),
        ("", "not a whole expression"),
        ("batch + 1", "compares nothing"),
        ("dtype == 'fp61'", "dtype is never 'fp61'"),
        ("dtype > 1", "not numbers"),
        ("batch < 5m or batch < 1s", "minutes or thousandths"),
        ("__import__('os').getpid()", "__import__ is not a parameter"),
        ("batch[0] > 1", "not a whole expression"),
        ("(" * 150 + "batch" + ")" * 150, "more than 200"),
        ("batch > 8", "no configuration meets 'batch > 8'"),
        ("1 > 2", "no configuration meets"),
    ],
)
def test_a_bad_rule_is_refused_with_its_cause(rule, cause):
    with pytest.raises(InvalidInputError, match=r"^where: ") as raised:
        space_of(rule, batch="1..8", dtype="fp16,bf16")
    assert cause in str(raised.value)


def test_rules_that_leave_nothing_only_together_are_refused():
    with pytest.raises(InvalidInputError, match="'a < b' and 'b < 2'"):
        space_of("a < b", "b < 2", a="1..1000000", b="1..1000000", c="0.1..0.9")


@pytest.mark.parametrize(
    ("rule", "values"),
    [
        ("a == b == c", "1..1000000"),
        ("a + b + c == 1000", "1..1000"),
        ("a * b * c == 4096", "1..4096"),
        ("a + b + c < 0.001", "0.0..1.0"),
        ("a % 65536 == 0 and b == a", "1..100000000"),
    ],
)
def test_a_very_sparse_space_gives_many_configurations(rule, values):
    space, taken = space_of(rule, a=values, b=values, c=values), set()
    for drawn in itertools.islice(space.draws(random.Random(0), taken), 30):
        assert space.holds(drawn)
        taken.add(space.key(drawn))
    assert len(taken) == 30


def test_a_ruled_out_configuration_is_moved_to_one_nearby():
    space = space_of("a == b", a="1..1000000", b="1..1000000", c="x,y")
    moved = space.within_rules({"a": "700000", "b": "700100", "c": "y"})
    assert (moved["a"], moved["c"]) == (moved["b"], "y")
    assert math.isclose(int(moved["a"]), 700_050, abs_tol=500)


def test_the_largest_configuration_is_an_allowed_one():
    assert space_of("cores <= 2", cores="1..64", b="1,2").largest() == {"cores": "2", "b": "2"}
