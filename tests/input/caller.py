"""Calls any RPC of a stack, knowing only the descriptors."""

import importlib
import pkgutil
from contextlib import ExitStack

import grpc
from google.protobuf import json_format, message_factory

import trimtab_protos
from tests.support import ROOT, raw_grpc
from tests.support.waiting import wait_for
from trimtab_protos.google_proto_descriptor_pool import default_google_proto_descriptor_pool

_PROTOS = ROOT / "protos"
_PROCESS_OF = {
    **dict.fromkeys(("collector", "operations", "access"), "metrics-collector"),
    **dict.fromkeys(("switch", "clusterd"), "switch-service"),
    **dict.fromkeys(("brain", "dlrover"), "brain-service"),
    **dict.fromkeys(("optimizer", "katib", "morphling"), "optimizer-service"),
}
_ENDLESS = ("Watch", "SubscribeDataTraceSwitch")
REFUSALS = {
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.ALREADY_EXISTS,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
}


def _methods():
    for module in pkgutil.walk_packages(trimtab_protos.__path__, "trimtab_protos."):
        importlib.import_module(module.name)
    for path in sorted(_PROTOS.rglob("*.proto")):
        file = default_google_proto_descriptor_pool.FindFileByName(str(path.relative_to(_PROTOS)))
        for service in file.services_by_name.values():
            yield from ((f"{service.full_name}/{each.name}", each) for each in service.methods)


METHODS = dict(_methods())


def route_of(short):
    (route,) = (each for each in METHODS if f".{each}".endswith(f".{short.lstrip('?')}"))
    return route


def request_for(short, fields):
    message = message_factory.GetMessageClass(METHODS[route_of(short)].input_type)()
    return json_format.ParseDict(fields, message)


class Caller(ExitStack):
    def __init__(self, stack):
        super().__init__()
        self._metadata = [("authorization", f"Bearer {stack.token()}")]
        self._channels = {
            name: self.enter_context(raw_grpc.channel(stack.address(name)))
            for name in set(_PROCESS_OF.values())
        }

    def call(self, short, request, headers=None):
        """The reply, or of a stream the replies. What starts trials returns once they are over.

        `headers` take the place of the admin's token.
        """
        method = METHODS[route := route_of(short)]
        folder = method.containing_service.file.name.removeprefix("trimtab/").partition("/")[0]
        channel = self._channels[_PROCESS_OF[folder]]
        parse = message_factory.GetMessageClass(method.output_type).FromString
        start = channel.unary_stream if method.server_streaming else channel.unary_unary
        body = request if isinstance(request, bytes) else request.SerializeToString()
        metadata = self._metadata if headers is None else [*headers.items()]
        reply = start(f"/{route}", None, parse)(body, timeout=60, metadata=metadata)
        if method.name in _ENDLESS:
            first = next(reply)
            reply.cancel()
            return [first]
        if method.name in ("Tune", "Apply", "AnnounceBuilds"):
            started = getattr(reply, "experiments", getattr(reply, "benchmarks", [reply]))
            for each in started:
                wait_for(lambda each=each: self._has_ended(each.name), seconds=240, pause=0.1)
        return list(reply) if method.server_streaming else reply

    def ask(self, short, **fields):
        return self.call(short, request_for(short, fields))

    def _has_ended(self, name):
        return self.ask("Experiments/GetExperiment", name=name).HasField("ended_at")
