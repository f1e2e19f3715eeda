"""Advice."""

from trimtab._client.base import AsyncBase, BlockingBase


class AsyncAdvice(AsyncBase):
    pass


class BlockingAdvice(BlockingBase):
    pass
