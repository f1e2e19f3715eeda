"""Which pods may call the compatible APIs without a token."""

import json

from tests.support.deployed import IMAGE

# Prints the status that each API gives. None of the requests names anything that exists.
CALLER = """
import asyncio, json, sys, urllib.error, urllib.request
from grpclib import GRPCError
from grpclib.client import Channel
from grpclib.const import Cardinality
from google.protobuf.wrappers_pb2 import BytesValue
from trimtab_protos.api.storage import GetResultRequest

async def status(address, route, request=b""):
    host, port = address.split(":")
    message = BytesValue.FromString(request)
    async with Channel(f"{host}.trimtab-system", int(port)) as channel:
        try:
            async with channel.request(route, Cardinality.UNARY_UNARY, BytesValue, BytesValue) as s:
                await s.send_message(message, end=True)
                await s.recv_message()
        except GRPCError as error:
            return error.status.name
    return "OK"

def result_of(trial):
    request = bytes(GetResultRequest(namespace=sys.argv[1], trial_name=trial))
    return "morphling-db-manager:6799", "/api.storage.DB/GetResult", request

calls = {
    "switch": ("clusterd-grpc-svc:8899", "/TrainingDataTrace/ModifyTrainingDataTraceSwitch"),
    "brain": ("dlrover-brain:50001", "/brain.Brain/get_job_metrics"),
    "katib": ("optimizer-service:6789", "/api.v1.beta1.Suggestion/GetSuggestions"),
    "own": result_of("own"),
    "other": result_of("other"),
    "ours": ("trimtab:9996", "/trimtab.operations.v1.Operations/ListDeadLetters"),
}
seen = {name: asyncio.run(status(*call)) for name, call in calls.items()}
try:
    urllib.request.urlopen("http://cpe-parser.trimtab-system/raw-parse", b"{}")
    seen["parser"] = "OK"
except urllib.error.HTTPError as error:
    seen["parser"] = "UNAUTHENTICATED" if error.code == 401 else "OK"
print(json.dumps(seen))
"""


def admitted(kubectl, pod):
    printed = kubectl("exec", pod, "--", "python", "-c", CALLER, kubectl.namespace)
    seen = json.loads(printed)
    assert not {"UNIMPLEMENTED", "UNAVAILABLE"} & {*seen.values()}, seen
    return {name for name in seen if seen[name] not in ("UNAUTHENTICATED", "PERMISSION_DENIED")}


def test_only_a_marked_namespace_and_a_trial_for_its_own_result(kubectl):
    trials = {"plain": "", "trial": f"{kubectl.namespace}/own"}
    for pod, trial in trials.items():
        options = [f"--image={IMAGE}", f"--annotations=trimtab/trial={trial}", "--command"]
        kubectl("run", pod, *options, "--", "sleep", "1000")
    kubectl("wait", "--for=condition=Ready", "--timeout=180s", "pod/plain", "pod/trial")
    assert admitted(kubectl, "plain") == set()
    assert admitted(kubectl, "trial") == {"own"}

    kubectl("label", "namespace", kubectl.namespace, "trimtab/compatible-apis=true")
    compatible = {"switch", "brain", "katib", "own", "other", "parser"}
    kubectl.wait_for(lambda: admitted(kubectl, "plain") == compatible)
    kubectl("label", "namespace", kubectl.namespace, "trimtab/compatible-apis-")
    kubectl.wait_for(lambda: admitted(kubectl, "plain") == set())
    kubectl("delete", "pod", *trials, "--now", "--wait=false")
