"""Plays stories against a stack."""

import json
import uuid

import grpc

from tests.input import stories
from tests.input.caller import REFUSALS, request_for

# These need an experiment that still runs.
RACING = (
    "Experiments/PauseExperiment",
    "Experiments/StopExperiment",
    "DB/SaveResult",
    "?DB/GetResult",
)


def fresh():
    return f"n{uuid.uuid4().hex[:8]}"


def attempt(caller, method, request):
    """The reply; None if the call is refused, as it may be only with a cause."""
    try:
        return caller.call(method, request)
    except grpc.RpcError as error:
        checked_refusal(method, error)
    return None


def checked_refusal(method, error):
    assert error.code() in REFUSALS, (method, error.code(), error.details())
    assert len(error.details()) > 10, (method, error.details())
    assert "metadata size" not in error.details(), "the client dropped the status"
    return error.details()


def play(caller, steps, call=None):
    """The requests and their replies, or nothing if the first is refused."""
    played, trial, link = [], stories.TRIAL, {}
    for method, fields in steps:
        text = json.dumps(fields).replace(stories.TRIAL, json.dumps(trial)[1:-1])
        for stand_in, value in link.items():
            text = text.replace(stand_in, value)
        request = request_for(method, json.loads(text))
        reply = (call or attempt)(caller, method, request)
        if reply is None and not played:
            return []
        if method == "?Experiments/GetExperiment" and reply and reply.trials:
            trial = reply.trials[0].name.partition("/")[2]
        if method == "JobLinks/CreateJobLink" and reply:
            link = {stories.LINK_ID: reply.id, stories.LINK_CODE: reply.code}
        played.append((method, request, reply))
    return played


def must_pass(caller, method, request):
    return attempt(caller, method, request) if method in RACING else caller.call(method, request)
