"""grpcio clients that know only the field numbers that Morphling and Katib use, not our protos."""

import itertools
import struct

import grpc

DOUBLE, INT, DISCRETE, CATEGORICAL = 1, 2, 3, 4
UNIFORM, LOG_UNIFORM, NORMAL, LOG_NORMAL = 1, 2, 3, 4
MINIMIZE, MAXIMIZE = 1, 2
CREATED, RUNNING, SUCCEEDED, KILLED, FAILED, METRICS_UNAVAILABLE, EARLY_STOPPED = range(7)
TIMEOUT = 60


def varint(number):
    number %= 2**64
    head = bytearray()
    while number > 127:
        head.append(number & 127 | 128)
        number >>= 7
    return bytes([*head, number])


def field(number, value):
    """A list is a repeated field, bytes are a message, and a float has 32 bits."""
    if isinstance(value, list):
        return b"".join(field(number, item) for item in value)
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    if isinstance(value, float):
        return varint(number << 3 | 5) + struct.pack("<f", value)
    data = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(data)) + data


def message(fields):
    return b"".join(itertools.starmap(field, fields.items()))


def pairs(values):
    return [message({1: name, 2: value}) for name, value in dict(values).items()]


def parts(data, number):
    """The values of one field of a message that has only strings and messages."""
    stream, found = iter(data), []

    def read_varint(byte):
        return byte if byte < 128 else byte & 127 | read_varint(next(stream)) << 7

    for first in stream:
        tag = read_varint(first)
        assert tag & 7 == 2
        value = bytes(itertools.islice(stream, read_varint(next(stream))))
        if tag >> 3 == number:
            found.append(value)
    return found


def points(reply):
    """Both replies have the same shape."""
    return [
        {b"".join(parts(p, 1)).decode(): b"".join(parts(p, 2)).decode() for p in parts(point, 1)}
        for point in parts(reply, 1)
    ]


def dial(stack, port):
    """A channel with a connection of its own, and never one that a killed service left behind."""
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(stack.address("optimizer-service", port), options)


def is_serving(channel, name):
    check = channel.unary_unary("/grpc.health.v1.Health/Check")
    return check(field(1, name), timeout=TIMEOUT) == field(1, 1)


class Morphling:
    def __init__(self, channel):
        self.get = channel.unary_unary("/api.suggestion.Suggestion/GetSuggestions")
        self._validate = channel.unary_unary("/api.suggestion.Suggestion/ValidateAlgorithmSettings")

    def request(self, algorithm, space, count, results=(), budget=0, maximize=True, settings=()):
        return message(
            {
                1: not results,
                2: algorithm,
                3: pairs(settings),
                4: budget,
                6: count,
                7: maximize,
                8: [message({1: pairs(point), 2: float(value)}) for point, value in results],
                9: self._parameters(space),
            }
        )

    def suggest(self, *arguments, **options):
        return points(self.get(self.request(*arguments, **options), timeout=TIMEOUT))

    def validate(self, algorithm, space, budget=10, settings=()):
        request = {1: algorithm, 2: pairs(settings), 3: budget, 4: True, 5: self._parameters(space)}
        return self._validate(message(request), timeout=TIMEOUT)

    def _parameters(self, space):
        items = space.items() if isinstance(space, dict) else space
        return [message({1: name, 2: DISCRETE, 3: values}) for name, values in items]


def ranged(name, kind, low, high, step="", distribution=0):
    return message({1: name, 2: kind, 3: message({1: high, 2: low, 4: step, 5: distribution})})


def listed(name, values, kind=CATEGORICAL):
    return message({1: name, 2: kind, 3: field(3, values)})


def trial(point, loss=None, condition=SUCCEEDED):
    metrics = {"other": "7"} | ({} if loss is None else {"loss": str(loss)})
    status = message({3: condition, 4: field(1, pairs(metrics))})
    return message({1: "trial", 2: field(3, field(1, pairs(point))), 3: status})


class Katib:
    def __init__(self, channel):
        self._get = channel.unary_unary("/api.v1.beta1.Suggestion/GetSuggestions")
        self._validate = channel.unary_unary("/api.v1.beta1.Suggestion/ValidateAlgorithmSettings")

    def suggest(self, algorithm, space, count, trials=(), total=None, **options):
        request = {
            1: self._experiment(algorithm, space, **options),
            2: list(trials),
            4: count,
            5: len(trials) + count if total is None else total,
        }
        return points(self._get(message(request), timeout=TIMEOUT))

    def validate(self, *arguments, **options):
        return self._validate(field(1, self._experiment(*arguments, **options)), timeout=TIMEOUT)

    def _experiment(self, algorithm, space, direction=MINIMIZE, settings=(), max_trials=0):
        spec = {
            1: field(1, space),
            2: message({1: direction, 3: "loss", 4: ["other"]}),
            3: message({1: algorithm, 2: pairs(settings)}),
            4: message({1: "medianstop"}),
            5: 3,
            6: max_trials,
            7: field(1, field(1, 8)),
        }
        return message({1: "experiment", 2: message(spec)})
