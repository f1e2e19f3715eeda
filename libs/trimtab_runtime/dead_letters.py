import sys

from trimtab_runtime.delivery.dead_letters import *  # noqa: F403

sys.modules[__name__] = sys.modules["trimtab_runtime.delivery.dead_letters"]
