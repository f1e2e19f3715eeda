"""Moved."""
# ruff: noqa
from trimtab_optimizer.tuning.heap import *
