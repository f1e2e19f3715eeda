"""Morphling's and Katib's stateless Suggestion APIs. See docs/suggestions.md."""

from trimtab_optimizer.compat.suggestion.api import serve

__all__ = ["serve"]
