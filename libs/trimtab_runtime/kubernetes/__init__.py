"""The Kubernetes API, on plain dicts.

`client.py` makes the calls, and `mirror.py` keeps a current copy of a kind's objects.
"""

from trimtab_runtime.kubernetes.client import (
    CONFIG_MAP,
    DEPLOYMENT,
    JOB,
    NAMESPACE,
    NODE,
    POD,
    SERVICE,
    ExpiredError,
    Kind,
    Kubernetes,
    Object,
)
from trimtab_runtime.kubernetes.mirror import Mirror, key_of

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
