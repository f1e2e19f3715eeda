"""Moved."""
# ruff: noqa
from trimtab_manifests.cpe.jobs import current_builds, current_jobs
