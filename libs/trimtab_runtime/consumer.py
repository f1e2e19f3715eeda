import sys

from trimtab_runtime.delivery.consumer import *  # noqa: F403

sys.modules[__name__] = sys.modules["trimtab_runtime.delivery.consumer"]
