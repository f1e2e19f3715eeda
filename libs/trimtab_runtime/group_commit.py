import sys

from trimtab_runtime.store.group_commit import *  # noqa: F403

sys.modules[__name__] = sys.modules["trimtab_runtime.store.group_commit"]
