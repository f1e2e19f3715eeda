"""Lets a pod report for its own namespace, with a token that Kubernetes has issued for Trimtab.

Nothing is stored or handed out: the kubelet renews such a token, and it ends with its pod.
"""

import re
import time

from trimtab_core.access.roles import Role
from trimtab_runtime.access.identity import Identity
from trimtab_runtime.access.named_tokens import Secret
from trimtab_runtime.kubernetes import Kind, Kubernetes

# The Kubernetes API refuses a token for this audience, and we refuse one for any other.
AUDIENCE = "trimtab"

_TOKEN_REVIEW = Kind("authentication.k8s.io/v1", "TokenReview", "tokenreviews", namespaced=False)
_JSON_WEB_TOKEN = re.compile(r"eyJ[\w-]{1,1000}\.[\w-]{1,4000}\.[\w-]{1,2000}", re.ASCII)
_ACCOUNT = re.compile(r"system:serviceaccount:([^:]+):[^:]+")
_TRUSTED_SECONDS = 600


async def review_token(kubernetes: Kubernetes, token: str) -> Secret | None:
    if not _JSON_WEB_TOKEN.fullmatch(token):
        return None
    asked = {"metadata": {}, "spec": {"token": token, "audiences": [AUDIENCE]}}
    status = (await kubernetes.create(_TOKEN_REVIEW, asked)).get("status", {})
    account = _ACCOUNT.fullmatch(status.get("user", {}).get("username", ""))
    # An authenticator that knows nothing of audiences accepts the token, and names none.
    if not (account and status.get("authenticated") and AUDIENCE in status.get("audiences", ())):
        return None
    identity = Identity(account[0], Role.TRAINER, frozenset([account[1]]))
    return Secret(identity, expires_at=time.time() + _TRUSTED_SECONDS)
