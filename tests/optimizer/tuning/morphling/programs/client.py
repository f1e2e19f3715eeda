"""Stands in for Morphling's stress client, with Google's gRPC and the contract's field numbers.

It prints what it and the service were started with, and saves 10 times the service's BATCH_SIZE
as its result. METRIC names the result (qps), and FAULT=silent|nan|flaky makes it misbehave.
"""

import json
import os
import sys
from http.client import HTTPConnection
from pathlib import Path

import grpc


def field(number, data):
    size, prefix = len(data), bytes([number << 3 | 2])
    while size > 127:
        size, prefix = size >> 7, prefix + bytes([size & 127 | 128])
    return prefix + bytes([size]) + data


fault = os.environ.get("FAULT")
marker = Path(os.environ["TRIMTAB_TRIAL_DIR"], "failed-once")
if fault == "flaky" and not marker.exists():
    marker.touch()
    sys.exit("try again")

connection = HTTPConnection(os.environ["ServiceName"])  # noqa: SIM112
connection.request("GET", "/")
response = connection.getresponse()
assert response.status == 200, "the client was started before the service was ready"
service = json.load(response)
client = {"env": dict(os.environ), "args": sys.argv[1:], "cores": [*os.sched_getaffinity(0)]}
print("facts", json.dumps({"service": service, "client": client}).replace("=", "\\u003d"))

value = "nan" if fault == "nan" else str(10 * float(service["env"].get("BATCH_SIZE", "1")))
request = field(1, client["env"]["Namespace"].encode())
request += field(2, client["env"]["TrialName"].encode())
for key, text in (("p99_ms", "7"), (os.environ.get("METRIC", "qps"), value)):
    request += field(4, field(1, key.encode()) + field(2, text.encode()))
if fault != "silent":
    address = os.environ["TRIMTAB_RESULT_ADDR"]
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        channel.unary_unary("/api.storage.DB/SaveResult")(request, timeout=60)
