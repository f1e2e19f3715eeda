"""Moved."""
# ruff: noqa
from trimtab_optimizer.benchmarks.log_stores import FolderLogStore as FolderShelf
from trimtab_optimizer.benchmarks.log_stores import LogStore as Shelf
from trimtab_optimizer.benchmarks.log_stores import MongoLogStore as StoreShelf
