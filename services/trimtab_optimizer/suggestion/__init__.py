"""Morphling's and Katib's stateless Suggestion APIs. See docs/suggestions.md."""

from trimtab_optimizer.suggestion.api import serve

__all__ = ["serve"]
