import sys

from trimtab_runtime.servers.intake import *  # noqa: F403

sys.modules[__name__] = sys.modules["trimtab_runtime.servers.intake"]
