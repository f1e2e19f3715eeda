"""The Kubernetes API, on plain dicts.

Start at `client.py`, which makes the calls. `kinds.py` says what they are about, `login.py` finds
the credentials, and `mirror.py` keeps a current copy of a kind's objects.
"""

from trimtab_runtime.kubernetes.client import ExpiredError, Kubernetes
from trimtab_runtime.kubernetes.kinds import (
    CONFIG_MAP,
    DEPLOYMENT,
    JOB,
    NAMESPACE,
    NODE,
    POD,
    SERVICE,
    Kind,
    Object,
    key_of,
)
from trimtab_runtime.kubernetes.mirror import Mirror

__all__ = [
    "CONFIG_MAP",
    "DEPLOYMENT",
    "JOB",
    "NAMESPACE",
    "NODE",
    "POD",
    "SERVICE",
    "ExpiredError",
    "Kind",
    "Kubernetes",
    "Mirror",
    "Object",
    "key_of",
]
