"""Morphling's and Katib's stateless Suggestion APIs. See docs/suggestions.md.

Only the protocols are here; `trimtab_search` chooses the points. Start at `api`, which has
`katib` or `morphling` read each message into a `problem.Request`.
"""

from trimtab_optimizer.compat.suggestion.api import serve

__all__ = ["serve"]
