"""Announces OpenShift's completed Builds to the benchmarks that track their configuration."""

import logging
from datetime import datetime

from trimtab_core.errors import InvalidInputError, NotFoundError
from trimtab_manifests.cpe.manifest import BUILD_CONFIG
from trimtab_optimizer.benchmarks.lifecycle import BenchmarkLifecycle
from trimtab_runtime.kubernetes import Kind, Kubernetes, Mirror, Object

log = logging.getLogger(__name__)

_BUILD = Kind("build.openshift.io/v1", "Build", "builds")


def follow_builds(kubernetes: Kubernetes, benchmarks: BenchmarkLifecycle) -> Mirror:
    """A new leader goes through all Builds, and so finds those that completed while none led."""

    async def on_change(old: Object | None, new: Object | None) -> None:
        if not (new and new["completed_at"] and new["config"].get("name")):
            return
        metadata, config = new["metadata"], new["config"]
        # A Build speaks only for a configuration of its own namespace.
        if config.get("namespace", metadata["namespace"]) != metadata["namespace"]:
            return
        try:
            await benchmarks.announce_completed(
                f"{config.get('kind') or BUILD_CONFIG}/{metadata['namespace']}/{config['name']}",
                f"{metadata['namespace']}-{metadata['name']}",
                datetime.fromisoformat(new["completed_at"]),
            )
        except (InvalidInputError, NotFoundError) as error:
            log.warning("build %s is not measured: %s", metadata["name"], error)

    return Mirror(kubernetes, _BUILD, on_change, trim=_essentials)


def _essentials(build: Object) -> Object:
    metadata, status = build["metadata"], build.get("status", {})
    completed_at = status.get("completionTimestamp") or metadata["creationTimestamp"]
    return {
        "metadata": {key: metadata[key] for key in ("namespace", "name", "uid")},
        "config": status.get("config") or {},
        "completed_at": completed_at if status.get("phase") == "Complete" else None,
    }
