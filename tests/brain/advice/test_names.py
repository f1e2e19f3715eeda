import pytest

from trimtab_brain.advice.names import recurring_name


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("ctr-20261224", "ctr"),
        ("ctr-2026-12-24-03-00", "ctr"),
        ("ctr_20261224T0300", "ctr"),
        ("ctr-20261224-0300", "ctr"),
        ("ctr-29384756", "ctr"),
        ("ctr-run-12", "ctr"),
        ("ctr-20261224-run3", "ctr"),
        ("resnet-50", "resnet-50"),
        ("a" + "-123456" * 35 + "x", "a" + "-123456" * 35 + "x"),
        ("20261224", "20261224"),
    ],
)
def test_recurring_names(name, family):
    assert recurring_name("team", name) == f"team/{family}"
