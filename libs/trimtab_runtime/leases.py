import sys

from trimtab_runtime.store.leases import *  # noqa: F403

sys.modules[__name__] = sys.modules["trimtab_runtime.store.leases"]
