import pytest

from trimtab_present.wording import figure


@pytest.mark.parametrize(
    ("value", "text"),
    [(0.123456, "0.1235"), (9999.7, "10000"), (-123456.7, "-123457"), (1e20, "1e+20")],
)
def test_a_figure_has_four_digits_or_its_whole_part(value, text):
    assert figure(value) == text
