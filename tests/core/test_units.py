from decimal import Decimal

import pytest

from trimtab.errors import InvalidInputError
from trimtab_core.units import parse_bytes, parse_cores, parse_quantity
from trimtab_manifests.reading.pods import resource_amount

QUANTITIES = {
    "100n": "1e-7",
    "250u": "0.00025",
    "1500m": "1.5",
    "2k": 2000,
    "3E": 3 * 10**18,
    "1Ei": 2**60,
    ".5Ki": 512,
    "1E3": 1000,
    "12e-003": "0.012",
    "+1.": 1,
    "-1.5Gi": -3 * 2**29,
}


@pytest.mark.parametrize(("text", "amount"), QUANTITIES.items())
def test_every_form_of_a_kubernetes_quantity(text, amount):
    assert parse_quantity(text, "f") == Decimal(amount)


@pytest.mark.parametrize("text", ["", "n", "1ni", "1mB", "1e", "--1", "1Zi", "1e1.5", "NaN"])
def test_what_is_no_quantity(text):
    with pytest.raises(InvalidInputError, match=r"f: .* is not a quantity"):
        parse_quantity(text, "f")


def test_resources_may_be_huge_or_tiny_and_never_negative():
    assert (parse_bytes("7Ei", "f"), parse_cores("100n", "f")) == (7 * 2**60, 1e-7)
    for read in (parse_bytes, parse_cores, lambda text, path: resource_amount("cpu", text, path)):
        with pytest.raises(InvalidInputError, match="f: '-1Gi'"):
            read("-1Gi", "f")
