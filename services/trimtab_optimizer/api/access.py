"""What a member may start. Only an admin runs a command as the services' own user.

So a member's trials run at its caller, or as pods in its namespace. Whatever makes an existing
experiment run more trials counts as starting them.
"""

from trimtab_core.access.roles import Role
from trimtab_core.errors import AccessDeniedError
from trimtab_manifests.bundle import Bundle
from trimtab_manifests.cpe.operators import BUILT_IN
from trimtab_runtime.access import Identity


def require_pods(who: Identity, *, has_pods: bool) -> None:
    """For what the service's own runner would run. `has_pods` says that this is Kubernetes."""
    if who.role is not Role.ADMIN and not has_pods:
        raise AccessDeniedError(
            "these trials would run as the services' own user, which takes an admin; a member's "
            "run at `trimtab tune` without --detach, at `trimtab speedup`, or as pods in a cluster"
        )


def check_bundle(who: Identity, bundle: Bundle) -> None:
    if who.role is not Role.ADMIN and bundle.operators:
        raise AccessDeniedError(
            "kind: a BenchmarkOperator may install things in the cluster; have an admin apply it"
        )
    for name in bundle.names:
        who.require(name, "metadata")
    for manifest in bundle.benchmarks:
        if manifest.operator.partition("/")[2] != BUILT_IN.name:
            who.require(manifest.operator, "spec.benchmarkOperator")
        for tracked in manifest.tracks:
            who.require(tracked.partition("/")[2], "spec.trackBuildConfigs")
