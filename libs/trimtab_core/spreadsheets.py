"""Keeps users' text as text in the CSV files that Trimtab writes."""

import re

from trimtab_core.terms import NUMBER


def not_a_formula(cell: str) -> str:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe leads it."""
    if cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not re.fullmatch(NUMBER, cell):
        return f"'{cell}"
    return cell
