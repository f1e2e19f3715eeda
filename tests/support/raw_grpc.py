"""A grpcio client that knows only routes and field numbers, as an outside program does."""

from pathlib import Path

import grpc

VARINT = 0
FIXED_WIDTHS = {1: 8, 5: 4}


def encode(fields):
    """`{number: text, bytes, or a dict for a nested message}` as protobuf."""
    encoded = b""
    for number, value in fields.items():
        if isinstance(value, dict):
            value = encode(value)
        data = value.encode() if isinstance(value, str) else value
        encoded += _varint(number << 3 | 2) + _varint(len(data)) + data
    return encoded


def decode(data):
    """`{number: int or bytes}`. A float or a fixed-width integer is left as its bytes."""
    fields, at = {}, 0
    while at < len(data):
        key, at = _read_varint(data, at)
        wire_type = key & 7
        if wire_type in FIXED_WIDTHS:
            value = FIXED_WIDTHS[wire_type]
        else:
            value, at = _read_varint(data, at)
        if wire_type != VARINT:
            value, at = data[at : at + value], at + value
        fields[key >> 3] = value
    return fields


def channel(address, tls=None):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    if tls is None:
        return grpc.insecure_channel(address, options)
    files = (
        file and Path(file).read_bytes() for file in (tls.ca_file, tls.key_file, tls.cert_file)
    )
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(*files), options)


def call(address, route, request, token=None, metadata=(), tls=None):
    headers = [*metadata, *([("authorization", f"Bearer {token}")] if token else [])]
    with channel(address, tls) as opened:
        body = request if isinstance(request, bytes) else encode(request)
        return decode(opened.unary_unary(route)(body, timeout=30, metadata=headers))


def refusal(*arguments, **options):
    """The status and message with which a call fails."""
    try:
        reply = call(*arguments, **options)
    except grpc.RpcError as error:
        return error.code(), error.details()
    raise AssertionError(f"the call succeeded with {reply}")


def _varint(number):
    more = b"" if number < 128 else _varint(number >> 7)
    return bytes([number & 127 | (128 if more else 0)]) + more


def _read_varint(data, at):
    number = shift = 0
    while True:
        number |= (data[at] & 127) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 128:
            return number, at
