"""Odd names and numbers in every field of every RPC."""

import copy
from functools import partial

import grpc
import pytest

from tests.input import odd, stories
from tests.input.caller import METHODS, request_for, route_of
from tests.input.playing import attempt, checked_refusal, fresh, must_pass, play
from tests.support import attribution
from tests.support.waiting import wait_for

# Each story, and how many times it is played with odd values. Then each call is made again.
STORIES = {
    stories.job: 4,
    stories.deleted_job: 1,
    stories.withdrawn_link: 1,
    stories.destination: 2,
    stories.removed_destination: 1,
    stories.token: 2,
    stories.dlrover_job: 4,
    stories.attribution: 4,
    stories.experiment: 5,
    stories.deleted_experiment: 1,
    stories.benchmark: 2,
    stories.suggestions: 0,
}
CHANGES_AT_ONCE = 8
# These would wait for ever.
WAITING = (("follow",), ("stop_at_end",))


def changed(request, changes):
    request = copy.deepcopy(request)
    for path, value in changes:
        odd.change(request, path, value)
    return request


def some_changes(request, rng):
    fields = odd.fields_of(request.DESCRIPTOR)
    paths = [path for path in fields if path not in WAITING]
    chosen = rng.sample(paths, min(CHANGES_AT_ONCE, len(paths)))
    return [(path, rng.choice(fields[path])) for path in chosen]


def in_every_field(request, number):
    """Of a oneof, only in the member that is set."""
    tops = request.DESCRIPTOR.fields_by_name
    return [
        (path, number)
        for path, values in odd.fields_of(request.DESCRIPTOR).items()
        if any(value is number for value in values)
        and not (tops[path[0]].containing_oneof and not request.HasField(path[0]))
    ]


class Meddler:
    """Makes each call with as many odd values as are taken, and leaves the story's name alone."""

    def __init__(self, name, choose):
        self.made = []
        self._name, self._choose = name.encode(), choose

    def __call__(self, caller, method, request):
        changes = [] if method[0] == "?" else self._choose(request)
        changes = [each for each in changes if self._keeps_name(request, each)]
        while True:
            self.made.append(describe(method, changes))
            try:
                return caller.call(method, changed(request, changes))
            except grpc.RpcError as error:
                message = checked_refusal(method, error)
            self.made.pop()
            if not changes:
                return None
            blamed = [each for each in changes if each[0][-1] in message]
            changes.remove((blamed or changes)[0])

    def _keeps_name(self, request, change):
        before, after = (each.SerializeToString() for each in (request, changed(request, [change])))
        return after.count(self._name) == before.count(self._name)


def describe(method, changes):
    values = ", ".join(f"{'.'.join(path)}={value!r:.30}" for path, value in changes)
    return f"{method}({values})" if changes else ""


def show(bystander, played):
    if played and played[-1][0] in ("Jobs/DeleteJob", "Experiments/DeleteExperiment"):
        return
    for method, _, reply in played:
        if method == "Reports/Join":
            bystander.show_job(reply.job)
        elif method == "?Advisor/Advise" and reply:
            bystander.cli("advise", reply.job)
        elif method == "Experiments/Tune":
            bystander.show_experiment(reply.name)
        elif method == "Experiments/Apply" and reply:
            for each in reply.experiments:
                bystander.show_experiment(each.name)


def meddle(caller, bystander, story, choose):
    meddler = Meddler(name := fresh(), choose)
    with bystander.watching(lambda: " ".join(filter(None, meddler.made))):
        show(bystander, play(caller, story(name), meddler))


def test_the_stories_call_every_method():
    told = {route_of(method) for story in STORIES for method, _ in story("name")}
    assert told == set(METHODS)


@pytest.mark.parametrize("story", STORIES, ids=lambda story: story.__name__)
def test_an_odd_value_is_refused_or_does_no_harm(caller, bystander, story):
    rng, sound = odd.seeded(), play(caller, story(fresh()), must_pass)
    for _ in range(odd.scaled(STORIES[story])):
        meddle(caller, bystander, story, partial(some_changes, rng=rng))
    for method, request, _ in sound * odd.scaled(1):
        for change in some_changes(request, rng):
            with bystander.watching(describe(method, [change])):
                attempt(caller, method, changed(request, [change]))
    bystander.assert_all_is_well()


@pytest.mark.parametrize("story", [stories.job, stories.dlrover_job], ids=["job", "dlrover_job"])
def test_each_extreme_number_in_every_field_that_takes_it(caller, bystander, story):
    for number in (*odd.DOUBLES, *odd.INTEGERS):
        meddle(caller, bystander, story, partial(in_every_field, number=number))
    bystander.assert_all_is_well()


@pytest.mark.parametrize("path", [("counters", "stepping_seconds"), ("usage", "seconds")])
def test_a_time_so_short_that_its_rate_is_infinite_is_refused(caller, path):
    join, _, (method, fields) = stories.job(fresh())[:3]
    play(caller, [join])
    with pytest.raises(grpc.RpcError, match=f"{'.'.join(path)}: 5e-324 must be 0, or at least"):
        caller.call(method, changed(request_for(method, fields), [(path, 5e-324)]))


def test_a_jobs_name_is_kept_exactly(odd_stack, caller, bystander):
    kept = []
    for text in odd.sample(odd.TEXTS, 10):
        with bystander.watching(f"{text!r:.50}"):
            if played := play(caller, stories.job(text)):
                kept.append(f"odd/{text}")
                assert all(reply is not None for _, _, reply in played)
                show(bystander, played)
    assert len(kept) > 3
    assert set(kept) <= {job["name"] for job in bystander.cli("jobs", "--json")}
    bystander.assert_all_is_well()
    for name in kept:
        event = bystander.cli("events", name, "--no-follow", "--type", "job.started", "--json")
        assert event["subject"] == event["data"]["job"] == name


def test_a_label_is_kept_exactly(odd_stack, caller):
    def associate(labels):
        method = "Attribution/AssociateExperimentIdLabels"
        fields = {"experiment_id": name, "labels": labels}
        return attempt(caller, method, request_for(method, fields)) is not None

    name = fresh()
    kept = [text for text in odd.TEXTS if associate([text])]
    assert len(kept) > 30
    assert associate(kept)
    wait_for(lambda: [each[2] for each in attribution.mappings(odd_stack, name)] == sorted(kept))


def test_an_experiments_name_and_values_are_kept_exactly(caller, bystander):
    kept = 0
    for text in odd.sample(odd.TEXTS, 6):
        for name, value in (text, "a"), (fresh(), text):
            with bystander.watching(f"{name!r:.50} {value!r:.50}"):
                if played := play(caller, stories.experiment(name, value)[:7]):
                    kept += 1
                    show(bystander, played)
                    (trial,) = played[1][2].trials
                    assert (trial.experiment, trial.values["x"]) == (f"odd/{name}", value)
                    assert f"<{value}>".encode() in b"".join(each.data for each in played[6][2])
    assert kept > 3
    bystander.assert_all_is_well()
