"""The public names that a user's own parser needs. See docs/parsers.md."""

from trimtab_parsers import NoResultError, Result

__all__ = ["NoResultError", "Result"]
