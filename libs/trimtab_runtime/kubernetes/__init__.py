"""The Kubernetes API, on plain dicts.

Start at `client.py`, which makes the calls. `kinds.py` says what they are about, `login.py` finds
the credentials, and `mirror.py` keeps a current copy of a kind's objects.
"""

from trimtab_runtime.kubernetes.client import ExpiredError as ExpiredError
from trimtab_runtime.kubernetes.client import Kubernetes as Kubernetes
from trimtab_runtime.kubernetes.kinds import *  # noqa: F403
from trimtab_runtime.kubernetes.mirror import Mirror as Mirror
