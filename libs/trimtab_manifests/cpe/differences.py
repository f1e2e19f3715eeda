"""Moved."""
# ruff: noqa
from trimtab_manifests.cpe.results import BUILD
