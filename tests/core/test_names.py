"""Names and quantities."""

import re
from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trimtab.errors import InvalidInputError
from trimtab_core import units
from trimtab_core.names import escape, full_name


@given(st.text(max_size=300) | st.text("a/ .*>$é\n", max_size=6))
def test_a_name_is_kept_exactly_or_refused_and_escapes_to_one_token(text):
    try:
        name = full_name(text)
    except InvalidInputError:
        return
    assert name in (text, f"default/{text}")
    for part in name.split("/"):
        assert re.fullmatch(r"[A-Za-z0-9_%-]+", escape(part))
        assert unquote(escape(part)) == part


@pytest.mark.parametrize(
    ("text", "size"),
    [("1.5Gi", 3 * 2**29), ("2G", 2 * 10**9), ("512MiB", 2**29), ("1e9", 10**9), ("8 GB", 8e9)],
)
def test_sizes(text, size):
    assert units.parse_bytes(text, "memory") == size


@pytest.mark.parametrize("text", ["512", "512m", "-1Gi", "lots", "", "nan", "1,5Gi"])
def test_a_slip_in_a_size_is_refused(text):
    with pytest.raises(InvalidInputError, match="--memory"):
        units.parse_bytes(text, "--memory")


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("1h30m", 5400), ("250ms", 0.25)])
def test_durations(text, seconds):
    assert units.parse_seconds(text, "--for") == seconds


@given(st.text("0123456789.eE+-mkMGiBsh ", max_size=12))
def test_the_parsers_give_a_positive_number_or_our_own_error(text):
    for parse in (units.parse_bytes, units.parse_cores, units.parse_seconds):
        try:
            assert parse(text, "field") > 0
        except InvalidInputError:
            continue
