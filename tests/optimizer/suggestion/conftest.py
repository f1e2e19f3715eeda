from contextlib import contextmanager

import grpc
import pytest

from tests.optimizer.suggestion import wire


@pytest.fixture
def channel(stack):
    address = stack.address("optimizer-service")
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as opened:
        yield opened


@pytest.fixture
def morphling(channel):
    return wire.Morphling(channel)


@pytest.fixture
def katib(channel):
    return wire.Katib(channel)


@pytest.fixture
def refused():
    @contextmanager
    def expect(words):
        with pytest.raises(grpc.RpcError) as caught:
            yield
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT, caught.value.details()
        assert words in caught.value.details()

    return expect
