import socket
import sys
from contextlib import contextmanager

import grpc
import pytest

from tests.optimizer.suggestion import wire
from tests.support.waiting import wait_for

SERVICE = """
from trimtab._shared.discovery import OPTIMIZER
from trimtab_optimizer.settings import OptimizerSettings
from trimtab_optimizer.suggestion import serve
from trimtab_runtime.service import run
run(OPTIMIZER, OptimizerSettings, serve)
"""


@pytest.fixture(scope="session")
def channel(stack):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        port, http_port = a.getsockname()[1], b.getsockname()[1]
    env = {
        "TRIMTAB_MONGO_URL": stack.mongo_url,
        "TRIMTAB_MONGO_DATABASE": "suggestions",
        "TRIMTAB_NATS_URL": stack.nats_url,
        "TRIMTAB_GRPC_PORT": str(port),
        "TRIMTAB_HTTP_PORT": str(http_port),
    }
    with (
        stack.spawn(sys.executable, "-c", SERVICE, env=env),
        grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as opened,
    ):
        wait_for(lambda: wire.is_serving(opened, ""), ignoring=grpc.RpcError)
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
