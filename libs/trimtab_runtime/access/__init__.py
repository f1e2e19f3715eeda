"""Who is calling, and what they may do.

`tokens.py` turns a call's headers into an `Identity`, which a handler gets from `caller()`. A
handler says whom it serves with `@allow`, and one that says nothing serves only admins.
`named_tokens.py` keeps the tokens, `audit.py` records changes, and `admission.py` says which pods
may call without a token.
"""

from trimtab_runtime.access.identity import Identity, caller
from trimtab_runtime.access.rules import Access, Rule, allow

__all__ = ["Access", "Identity", "Rule", "allow", "caller"]
