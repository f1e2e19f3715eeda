"""A named token's life: it is made, used, rotated, revoked or left to expire."""

import grpc
import pymongo
import pytest

from tests.input import stories
from tests.input.caller import Caller, request_for
from tests.input.playing import fresh, play
from tests.support import raw_grpc
from tests.support.stack import TRIMTAB, Stack
from tests.support.waiting import wait_for
from trimtab.errors import InvalidInputError, UnauthenticatedError
from trimtab_core.access.acting import Acting
from trimtab_core.access.roles import Role
from trimtab_core.identity import find_run_id

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """One of its own, since a token that names a namespace closes that to other tests."""
    with Stack(tmp_path_factory.mktemp("tokens")) as running:
        yield running


@pytest.fixture
def caller(stack):
    with Caller(stack) as opened:
        yield opened


def bearer(token):
    return {"authorization": f"Bearer {token}"}


def status(caller, headers, method, **fields):
    try:
        caller.call(method, request_for(method, fields), headers)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def test_the_secret_is_shown_once_and_kept_nowhere(stack):
    name = fresh()
    made = stack.json("tokens", "create", name, "--role", "member", "--namespace", "vision")
    env = {"TRIMTAB_TOKEN": made["token"]}
    me = {"name": name, "role": "member", "namespaces": ["vision"]}
    assert stack.json("tokens", "whoami", env=env) == me
    (listed,) = (each for each in stack.json("tokens", "list") if each["name"] == name)
    assert listed == {key: value for key, value in made.items() if key != "token"}
    assert "exists" in stack.cli("tokens", "create", name, "--role", "viewer", status=1).stderr
    stack.cli("tokens", "create", "own", "--role", "admin", env=env, status=1)
    with pymongo.MongoClient(stack.mongo_url) as mongo:
        database = mongo.trimtab
        kept = str([list(database[each].find()) for each in database.list_collection_names()])
    kept += "".join(log.read_text() for log in stack.home.glob("logs/*.log"))
    assert name in kept
    assert made["token"][8:56] not in kept
    with (
        stack.client(token=made["token"].replace(".vision", ".other")) as forged,
        pytest.raises(UnauthenticatedError),
    ):
        forged.whoami()


@pytest.mark.parametrize(
    ("arguments", "field"),
    [
        (("a b", "viewer"), "name"),
        (("admin-token", "viewer"), "name"),
        (("a", "reader"), "role"),
        (("a", "admin", ["vision"]), "namespaces"),
        (("a", "viewer", ["vision/job"]), "namespaces"),
        (("a", "viewer", ["*"]), "namespaces"),
        (("a", "viewer", "vision"), "namespaces"),
    ],
)
def test_a_bad_token_is_refused_with_its_field(stack, arguments, field):
    with stack.client() as admin, pytest.raises(InvalidInputError, match=f"^{field}: "):
        admin.create_token(*arguments)


def test_revoking_ends_calls_and_open_streams_at_other_services(stack, caller):
    name = fresh()
    token = stack.new_token("trainer", "odd", name=name)
    play(caller, stories.job(name)[:1])
    with stack.client(token=token) as holder:
        acting = bearer(stack.token()) | Acting(token_id=holder.whoami().token_id).headers()
    with raw_grpc.channel(stack.address("switch-service")) as channel:
        watch = channel.unary_stream("/trimtab.switch.v1.TraceSwitches/Watch")
        streams = [
            watch(raw_grpc.encode({1: name, 2: fresh()}), metadata=[*headers.items()], timeout=60)
            for headers in (bearer(token), acting)
        ]
        assert all(map(next, streams))
        stack.cli("tokens", "revoke", name)
        for stream in streams:
            with pytest.raises(grpc.RpcError, match="has been revoked"):
                list(stream)
    assert status(caller, bearer(token), "Reports/GetTime") == "UNAUTHENTICATED"
    # The name may be used again, which does not revive the old secret.
    assert status(caller, bearer(stack.new_token("trainer", name=name)), "Reports/GetTime") == "OK"
    assert status(caller, bearer(token), "Reports/GetTime") == "UNAUTHENTICATED"


def test_a_namespace_stays_closed_until_it_is_released(stack, caller):
    name = fresh()
    caller.ask("Reports/Join", job=f"{name}/job", run_id=name, member={"id": name})

    def without_a_token():
        method = "TrainingDataTrace/GetTrainingDataTraceSwitch"
        return status(caller, {}, method, jobNsName=f"{name}/job")

    assert without_a_token() == "OK"
    token = stack.new_token("viewer", name, name=name)
    wait_for(lambda: without_a_token() == "UNAUTHENTICATED")
    stack.cli("tokens", "revoke", name)
    asking = ("TraceSwitches/GetSwitches", {"job": "job"})
    wait_for(lambda: status(caller, bearer(token), asking[0], **asking[1]) == "UNAUTHENTICATED")
    assert without_a_token() == "UNAUTHENTICATED"
    stack.cli("tokens", "revoke", name, "--release-namespaces")
    wait_for(lambda: without_a_token() == "OK")


def test_an_expired_token_is_refused_and_a_rotation_does_not_revive_its_secret(stack, caller):
    name = fresh()
    old = stack.json("tokens", "create", name, "--role", "trainer", "--expires", "1s")["token"]
    wait_for(lambda: status(caller, bearer(old), "Reports/GetTime") == "UNAUTHENTICATED")
    assert {each["name"]: each["state"] for each in stack.json("tokens", "list")}[name] == "expired"
    with stack.client() as admin:
        admin.rotate_token(name)
    assert status(caller, bearer(old), "Reports/GetTime") == "UNAUTHENTICATED"


def test_a_rotation_keeps_the_running_job_and_lets_the_old_secret_do_nothing_else(stack, caller):
    name = fresh()
    old = stack.new_token("member", "odd", name=name)
    launch = (TRIMTAB, "run", "--name", name, "--", "sh", "-c", "read line; exit 3")
    with stack.spawn(*launch, env={"TRIMTAB_TOKEN": old}) as job, stack.client() as admin:
        wait_for(lambda: status(caller, None, "Jobs/GetJob", name=f"odd/{name}") == "OK")
        middle = stack.json("tokens", "rotate", name)["token"]
        assert status(caller, bearer(old), "Jobs/ListJobs") == "OK"
        new = stack.json("tokens", "rotate", name, "--grace", "0")["token"]
        listing = [status(caller, bearer(each), "Jobs/ListJobs") for each in (old, middle, new)]
        assert listing == ["UNAUTHENTICATED", "UNAUTHENTICATED", "OK"]

        def join(run_id):
            member = {"id": fresh(), "rank": 0}
            return status(
                caller, bearer(old), "Reports/Join", job=name, run_id=run_id, member=member
            )

        assert (join(admin.job(f"odd/{name}").id), join(fresh())) == ("OK", "UNAUTHENTICATED")
        job.communicate("\n")
        assert admin.job(f"odd/{name}").run.exit_code == 3


def test_a_run_that_loses_its_token_has_not_crashed_and_wastes_nothing(tmp_path):
    with Stack(tmp_path, TRIMTAB_LOST_AFTER_SECONDS="5") as stack, stack.client() as admin:
        env = {"TRIMTAB_TOKEN": stack.new_token("trainer", "lab", name="jobs")}

        def cause(job):
            runs = [each.run for each in admin.jobs() if each.name == job and each.run]
            return runs and (runs[0].failure.cause if runs[0].failure else runs[0].state)

        with stack.spawn(TRIMTAB, "run", "--name", "killed", "--", "cat", env=env) as killed:
            wait_for(lambda: cause("lab/killed"))
            killed.kill()
            wait_for(lambda: cause("lab/killed") == "crash")
        with stack.spawn(TRIMTAB, "run", "--name", "alive", "--", "cat", env=env):
            wait_for(lambda: cause("lab/alive") == "running")
            admin.revoke_token("jobs")
            wait_for(lambda: cause("lab/alive") == "token_refused")
        found = [admin.diagnose(job).findings[0].cause for job in ("lab/killed", "lab/alive")]
        assert found == ["crash", "token_refused"]
        assert "can no longer report" in stack.cli("diagnose", "lab/alive").stdout
        failed = {row.name for row in admin.fleet(by="job").rows if row.failed_hours}
        assert "lab/alive" not in failed


def test_tokens_are_checked_while_mongodb_is_away(stack, caller):
    token, revoked = stack.new_token("trainer", "odd"), stack.new_token("trainer", name="gone")
    stack.cli("tokens", "revoke", "gone")
    with stack.without("mongodb"):
        found = [status(caller, bearer(t), "Reports/GetTime") for t in (token, revoked, "x")]
        assert found == ["OK", "UNAUTHENTICATED", "UNAUTHENTICATED"]
    stack.kill("metrics-collector")
    with Caller(stack) as again:
        assert status(again, bearer(token), "Reports/GetTime") == "OK"


def test_changes_are_recorded_with_the_tokens_name(stack, caller):
    name = fresh()
    env = {"TRIMTAB_TOKEN": stack.new_token("member", "odd", name=name)}
    stack.cli("run", "--name", name, "--", "true", env=env)
    stack.cli("trace", "on", name, env=env)
    stack.cli("jobs", env=env)
    assert caller.ask("TraceSwitches/GetSwitches", job=f"odd/{name}").state.changed_by.startswith(
        name
    )
    stack.cli("pause", "nothing", env=env, status=2)
    stack.cli("delete", "job", name, env=env)
    stack.cli("tokens", "history", env=env, status=1)
    assert [
        (each["method"], each["subject"], each["outcome"])
        for each in stack.json("tokens", "history", name)
    ] == [
        ("DeleteJob", f"odd/{name}", "done"),
        ("PauseExperiment", "odd/nothing", "not_found"),
        ("SetSwitches", f"odd/{name}", "done"),
    ]
    made = stack.json("tokens", "history", "admin-token", "--limit", 1)[0]
    assert (made["method"], made["subject"]) == ("CreateToken", f"{name} (member in odd)")


def test_only_an_admin_may_act_as_another(stack, caller):
    acting = Acting(name="ada", role=Role.MEMBER, namespaces=frozenset(["vision"])).headers()
    me = caller.call("Tokens/GetCaller", b"", bearer(stack.token()) | acting)
    assert (me.name, me.role, me.namespaces) == ("ada", "member", ["vision"])
    member = bearer(stack.new_token("member", "speech"))
    assert status(caller, member | acting, "Tokens/GetCaller") == "PERMISSION_DENIED"
    for value in ("", "[]", '{"name": "ada", "role": "root"}', '{"name": "a", "namespaces": "x"}'):
        headers = bearer(stack.token()) | {"trimtab-as": value}
        assert status(caller, headers, "Tokens/GetCaller") == "INVALID_ARGUMENT"


def test_no_team_can_take_the_id_that_another_will_derive(stack):
    job, torchrun = "owners/train", {"TORCHELASTIC_RUN_ID": "1234"}
    first = find_run_id(job, torchrun)
    others = {"TRIMTAB_TOKEN": stack.new_token("trainer", "others")}
    stack.cli("run", "--name", "early", "--", "true", env=others | {"TRIMTAB_RUN_ID": first})
    owners = {"TRIMTAB_TOKEN": stack.new_token("trainer", "owners")}
    stack.cli("run", "--name", job, "--", "true", env=owners | torchrun)
    ids = {each["job"]: each["id"] for each in stack.json("jobs", "others/early")}
    ids |= {each["job"]: each["id"] for each in stack.json("jobs", job)}
    assert ids[job] == first != ids["others/early"]
