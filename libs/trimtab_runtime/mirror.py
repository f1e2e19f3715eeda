import sys

from trimtab_runtime.kubernetes.mirror import *  # noqa: F403

sys.modules[__name__] = sys.modules["trimtab_runtime.kubernetes.mirror"]
