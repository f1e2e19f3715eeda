"""MongoDB. The four services reach its driver only through this package.

Start at `collection.py`. `listing.py` builds searchable lists on it, and `leases.py` leaders.
`bounds.py` keeps bulky collections within a size.

A write that returns has been journaled. Any call may raise `UnavailableError`, and a write that
does may or may not have happened, so callers make their writes safe to repeat.
"""

from trimtab_runtime.store.bounds import Bulk
from trimtab_runtime.store.collection import Collection, Document, Edit, Index, Migration, Query
from trimtab_runtime.store.connection import Store

__all__ = ["Bulk", "Collection", "Document", "Edit", "Index", "Migration", "Query", "Store"]
