"""Moved."""
# ruff: noqa
from trimtab_optimizer.engine.retention import retain as keep
