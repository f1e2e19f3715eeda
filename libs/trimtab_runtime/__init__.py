"""What every service is built from. This package is private to Trimtab.

Start at `service.py`, which joins the parts: `servers/` answers gRPC and HTTP, `store/` is MongoDB,
`access/` says who may call what, `delivery/` carries the events of `events.py` over NATS, and
`kubernetes/` calls a cluster.
"""

import gc

# At the default of 700, the garbage collector walks the calls in flight every few calls, and takes
# a tenth of a service's start. It is set here so that it holds for the imports too.
gc.set_threshold(20_000)
