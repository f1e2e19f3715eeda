from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trimtab.errors import InvalidInputError
from trimtab_manifests.cpe.matrix import read_spec
from trimtab_manifests.cpe.paths import parse_paths, typed
from trimtab_manifests.reading.fields import Field

SPEC = """
n: 1
f: 0.5
b: true
s: "7"
list: [a, b]
env: [{name: A, value: x}, {name: a.b;c}]
"""


def written(location, value):
    spec = read_spec(SPEC)
    (path,) = parse_paths(Field(location, "location"))
    path.write(spec, value)
    before = typed(read_spec(SPEC))
    return {key: item for key, item in typed(spec).items() if before.get(key) != item}


@pytest.mark.parametrize(
    ("location", "value", "changed"),
    [
        (".n", "010", {"n": 10}),
        (".n", "1.5", {"n": 1.5}),
        (".n", "500m", {"n": "500m"}),
        (".f", "2", {"f": 2.0}),
        (".b", "false", {"b": False}),
        (".s", "8", {"s": "8"}),
        (".new.deep", "1", {"new": {"deep": "1"}}),
        (".list[1]", "z", {"list": ["a", "z"]}),
        (".list[7]", "z", {"list": ["a", "b", "z"]}),
        (".sel.(ibm.com/zone)", "z", {"sel": {"ibm.com/zone": "z"}}),
        (".sel.(zone).x", "z", {"sel": {"zone": {"x": "z"}}}),
        (".more[name=B].value", "z", {"more": [{"name": "B", "value": "z"}]}),
        (
            ".env[name=a.b;c].value",
            "z",
            {"env": [{"name": "A", "value": "x"}, {"name": "a.b;c", "value": "z"}]},
        ),
    ],
)
def test_a_value_is_written_in_the_type_of_the_one_it_replaces(location, value, changed):
    assert repr(written(location, value)) == repr(changed)


@pytest.mark.parametrize(
    ("location", "value", "message"),
    [
        ("n", "1", "character 1 of 'n': a path starts with a dot"),
        (".a..b", "1", "character 3"),
        (".list[-1]", "1", "character 6"),
        (".n;", "1", "character 4"),
        (".env[5].value", "1", "index 5 is past the end of a list of 2"),
        (".n.deeper", "1", "no mapping"),
        (".s[0]", "1", "no list"),
        (".n", "many", "'many' replaces the number 1"),
        (".b", "2", "must be true or false"),
    ],
)
def test_what_upstream_crashes_on_or_makes_zero_is_refused(location, value, message):
    with pytest.raises(InvalidInputError, match=r"^location: ") as refusal:
        written(location, value)
    assert message in str(refusal.value)


_PIECES = [".n", ".f", ".b", ".list", ".env", ".x", "[0]", "[9]", "[name=A]", ".(a.b)", *".;[]()="]


@pytest.mark.slow
@settings(max_examples=1000)
@given(st.lists(st.sampled_from(_PIECES) | st.text(max_size=2), max_size=5), st.text(max_size=5))
def test_any_path_is_written_or_raises_our_error(pieces, value):
    spec = read_spec(SPEC)
    with suppress(InvalidInputError):
        for path in parse_paths(Field("".join(pieces), "location")):
            path.read(spec)
            path.write(spec, value)
