from contextlib import contextmanager

import grpc
import pytest

from tests.optimizer.compat.suggestion import wire


@pytest.fixture
def channel(stack):
    with wire.dial(stack, "grpc") as opened:
        yield opened


@pytest.fixture
def morphling(channel):
    return wire.Morphling(channel)


@pytest.fixture
def katib(stack):
    with wire.dial(stack, "katib") as opened:
        yield wire.Katib(opened)


@pytest.fixture
def refused():
    @contextmanager
    def expect(words):
        with pytest.raises(grpc.RpcError) as caught:
            yield
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT, caught.value.details()
        assert words in caught.value.details()

    return expect
