import sys

from trimtab_runtime.store.listing import *  # noqa: F403

sys.modules[__name__] = sys.modules["trimtab_runtime.store.listing"]
