import sys

from trimtab_runtime.delivery.scrubbing import *  # noqa: F403

sys.modules[__name__] = sys.modules["trimtab_runtime.delivery.scrubbing"]
