"""Moved."""
# ruff: noqa
from trimtab_optimizer.migrations.format_1 import SecretsMigration
