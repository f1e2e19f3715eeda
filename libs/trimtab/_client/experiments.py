"""Experiments."""

from trimtab._client.base import AsyncBase, BlockingBase


class AsyncExperiments(AsyncBase):
    pass


class BlockingExperiments(BlockingBase):
    pass
