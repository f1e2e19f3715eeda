"""Makes every RPC and route as every role, of the team that it is about and of another.

The calls are the stories of tests/input, which are about the namespace `odd` and must cover every
method. An outsider's answer must show nothing, and be the same as if `odd` had no such thing.
"""

import json
import sys
import time
import urllib.error
import urllib.request

import grpc
import pytest

from tests.input import stories
from tests.input.caller import METHODS, Caller, request_for, route_of
from tests.input.playing import RACING, fresh, play
from tests.input.test_odd_calls import STORIES
from tests.security.roles import OF_NO_TEAM, ROLES, RUN_COMMANDS
from tests.security.route_tables import tables_of
from tests.support.stack import TRIMTAB, Stack, has_ended
from tests.support.waiting import wait_for
from trimtab_core.access.acting import Acting
from trimtab_core.access.roles import Role
from trimtab_core.rpc.discovery import COLLECTOR, SERVICES

pytestmark = pytest.mark.server
NAMED = ("trainer", "viewer", "member")
DENIED = {"PERMISSION_DENIED", "UNAUTHENTICATED"}
# One team's name begins with the other's, which a careless filter would confuse.
OURS, THEIRS = "odd", "od"
# Another team's id is refused as unknown or as taken.
REFUSED = {*DENIED, "NOT_FOUND", "ALREADY_EXISTS"}


class Teams(Caller):
    def __init__(self, stack):
        super().__init__(stack)
        self.stack = stack
        self.tokens = {(r, ns): stack.new_token(r, ns) for r in NAMED for ns in (OURS, THEIRS)}

    def headers(self, who, job=""):
        role, _ = who
        if role == "nobody":
            return {}
        if role == "guest":
            acting = Acting(name="sender", role=Role.VIEWER, namespaces=None, job=job)
            return {"authorization": f"Bearer {self.stack.token()}", **acting.headers()}
        return {"authorization": f"Bearer {self.tokens[who]}"}

    def answer(self, headers, method, request):
        """The status, and the text of the reply or of the refusal."""
        try:
            return "OK", str(self.call(method, request, headers))
        except grpc.RpcError as error:
            return error.code().name, error.details()

    def must(self, who, method, **fields):
        return self.call(method, request_for(method, fields), self.headers(who))


@pytest.fixture(scope="module")
def teams(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("teams")) as stack, Teams(stack) as caller:
        # A service hears within a second or so that a namespace has become a team's.
        for token in (stack.new_token("viewer", OURS), stack.new_token("viewer", THEIRS)):
            for service in SERVICES:
                get(stack, service, "GET", "/metrics", token)
        yield caller


def get(stack, service, method, path, token):
    request = urllib.request.Request(f"http://{stack.address(service.name, 'http')}{path}")
    request.method = method
    request.add_header("Authorization", f"Bearer {token}")
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def without_paging(request):
    for field in {"page_size", "page_token"} & {*request.DESCRIPTOR.fields_by_name}:
        request.ClearField(field)
    return request


def renamed(request, name, other):
    return request.FromString(request.SerializeToString().replace(name.encode(), other.encode()))


def check_outsiders(teams, name, method, request):
    short, is_read = method.lstrip("?"), method.startswith("?")
    served, unknown = ROLES.get(short, set()), fresh()
    outsiders = [*((role, THEIRS) for role in NAMED), ("nobody", ""), ("guest", OURS)]
    outsiders += [(role, OURS) for role in NAMED if role not in served]
    for who in outsiders:
        headers = teams.headers(who, job=f"{OURS}/another")
        status, text = teams.answer(headers, method, request)
        where = (method, who, status, text)
        is_compatible = not route_of(method).startswith("trimtab.")
        if who[0] not in served and not is_compatible:
            assert status in DENIED, where
        elif short.startswith(OF_NO_TEAM):
            assert status in {"OK", *DENIED}, where
        elif status == "OK":
            assert is_read, where
            assert name not in text, where
            assert f"{OURS}/" not in text, where
        else:
            assert status in REFUSED, where
            assert (
                f"{OURS}/{name}" not in text
                or f"{OURS}/{name}" in str(request)
                or short.startswith(("DB/", "Brain/"))
            ), where
            if is_read:
                same = teams.answer(headers, method, renamed(request, name, unknown))
                assert (status, text.replace(name, unknown)) == same, where


def call_as_insiders(teams, name, method, request):
    """Returns the admin's reply, or for a change that of the first role that may make it."""
    short, is_read = method.lstrip("?"), method.startswith("?")
    served = sorted(ROLES.get(short, ()), reverse=True)
    insiders = [teams.headers((role, OURS), job=f"{OURS}/{name}") for role in served]
    if short in RUN_COMMANDS:
        status, text = teams.answer(insiders.pop(), method, request)
        assert (status, "services' own user" in text) == ("PERMISSION_DENIED", True), method
    try:
        reply = teams.call(method, request, None if is_read or not insiders else insiders.pop(0))
    except grpc.RpcError as error:
        if method not in RACING or error.code().name in DENIED:
            raise
        return None
    for headers in insiders:
        status, text = teams.answer(headers, method, request)
        assert status == "OK" if is_read else status not in DENIED, (method, status, text)
        assert name in text or not is_read or name not in str(reply), (method, text)
    return reply


@pytest.mark.parametrize("story", STORIES, ids=lambda story: story.__name__)
def test_every_rpc_serves_its_roles_within_their_namespace_and_no_other(teams, story):
    name = fresh()

    def call(_, method, request):
        request = without_paging(request)
        check_outsiders(teams, name, method, request)
        return call_as_insiders(teams, name, method, request)

    assert len(play(teams, story(name), call)) == len(story(name))


def test_the_table_of_roles_names_only_methods_that_exist():
    assert {route_of(short) for short in ROLES} < {*METHODS}


def test_every_route_serves_its_roles_and_shows_a_team_only_its_own(teams):
    stack, name = teams.stack, fresh()
    play(teams, stories.job(name)[:3] + stories.attribution(name)[-3:])
    everywhere = {role: stack.new_token(role) for role in NAMED}
    wait_for(lambda: name in get(stack, COLLECTOR, "GET", "/metrics", everywhere["viewer"])[1])
    tokens = teams.tokens | {(role, None): token for role, token in everywhere.items()}
    tables = tables_of(stack)
    for service in SERVICES:
        for registered, path in tables[service.name]["http"]:
            for (role, namespace), token in tokens.items():
                status, text = get(stack, service, registered.replace("*", "GET"), path, token)
                if path in ("/livez", "/readyz", "/raw-parse"):
                    is_served = True
                elif path == "/metrics":
                    is_served = role != "trainer"
                elif path == "/push":
                    is_served = role == "member" and not namespace
                elif path.startswith(("/prom/", "/debug/prom/", "/parse", "/log")):
                    is_served = role != "trainer" and not namespace
                else:
                    is_served = False
                assert (status not in (401, 403)) == is_served, (path, role, namespace, status)
                assert namespace != THEIRS or name not in text, (path, role)
    own = get(stack, COLLECTOR, "GET", "/metrics", teams.tokens["viewer", OURS])[1]
    series = [line for line in own.splitlines() if not line.startswith("#")]
    assert any(name in line for line in series)
    assert all(f'namespace="{OURS}"' in line for line in series)


def test_another_teams_ids_cannot_be_borrowed_for_ones_own_job(teams):
    name, own, trainer = fresh(), fresh(), ("trainer", THEIRS)
    play(teams, stories.job(name)[:8] + stories.dlrover_job(name)[:3])
    teams.must(trainer, "Reports/Join", job=own, run_id=own, member={"id": own})
    meta = {"uuid": name, "name": own, "namespace": THEIRS, "user": "eve"}
    attempts = {
        "Reports/Join": [
            {"job": own, "run_id": name, "member": {"id": fresh()}, "setup": {"python": "2"}},
            {"job": own, "run_id": own, "member": {"id": name}},
        ],
        "TraceSwitches/Watch": [{"run_id": own, "member_id": name}],
        "Brain/persist_metrics": [{"job_meta": meta, "metrics_type": 5, "job_exit_reason": "OOM"}],
    }
    for method, requests in attempts.items():
        for fields in requests:
            status, text = teams.answer(teams.headers(trainer), method, request_for(method, fields))
            assert (status, f"{OURS}/" in text) == ("ALREADY_EXISTS", False), (method, text)
    assert teams.ask("Diffs/SummarizeRun", job=f"{OURS}/{name}").setup["python"] == "3.12.1"


@pytest.mark.parametrize(
    ("method", "field"),
    [
        ("Jobs/GetJob", "name"),
        ("TraceSwitches/GetSwitches", "job"),
        ("Advisor/Advise", "job"),
        ("Experiments/GetExperiment", "name"),
    ],
)
def test_a_mistyped_name_is_not_answered_with_another_teams(teams, method, field):
    name = fresh()
    play(
        teams,
        [
            stories.job(name)[0],
            ("Speedups/StartSpeedup", {"job": f"{OURS}/{name}", "command": ["x"]}),
        ],
    )
    request = request_for(method, {field: f"{THEIRS}/{name}"})
    assert f"{OURS}/{name}" in teams.answer(None, method, request)[1]
    status, text = teams.answer(teams.headers(("viewer", THEIRS)), method, request)
    assert (status, f"{OURS}/" in text) == ("NOT_FOUND", False)


def test_dlrovers_plans_learn_only_from_their_own_team(teams):
    model = {"variable_count": int(time.time()), "op_count": 7, "total_variable_size": 7}

    def report(namespace, uuid, kind, **fields):
        meta = {"uuid": uuid, "name": uuid, "namespace": namespace, "user": "ada"}
        trainer = ("trainer", namespace)
        teams.must(trainer, "Brain/persist_metrics", job_meta=meta, metrics_type=kind, **fields)

    def learns_from(namespace):
        report(namespace, uuid := fresh(), 3, model_feature=model)
        subject = {"type": "job_stage_create", "jobs": [{"uid": uuid}]}
        teams.must(("trainer", namespace), "Brain/optimize", **subject)
        return teams.ask("Advisor/ListPlans", run_id=uuid).plans[0].similar_run_ids

    report(OURS, huge := fresh(), 3, model_feature=model)
    pods = [{"pod_name": f"{huge}-worker-0", "cpu_usage": 1, "mem_usage": 400 * 2**30}]
    report(OURS, huge, 4, runtime_info={"running_pods": pods, "global_step": 1})
    report(OURS, huge, 5, job_exit_reason="Completed")
    assert (learns_from(OURS), learns_from(THEIRS)) == ([huge], [])


def test_a_members_search_runs_at_the_caller_and_learns_only_from_its_team(teams, tmp_path):
    parameter = fresh()
    script = f'echo "$PPID $TRIMTAB_TOKEN" >> {tmp_path}/seen; echo qps=$1'

    def tune(namespace):
        words = ("tune", "--param", f"{parameter}=1..3", "--maximize", "qps", "--confirm", 0)
        command = ("--json", "--", "sh", "-c", script, "sh", f"{{{parameter}}}")
        env = {"TRIMTAB_TOKEN": teams.tokens["member", namespace]}
        with teams.stack.spawn(TRIMTAB, *words, *command, env=env) as process:
            result = json.loads(process.communicate()[0])
        assert {*(tmp_path / "seen").read_text().split()} == {str(process.pid)}
        (tmp_path / "seen").unlink()
        assert result["name"].startswith(f"{namespace}/")
        return teams.ask("Experiments/GetExperiment", name=result["name"])

    first = tune(OURS)
    assert (first.state, first.best.values[parameter]) == ("succeeded", "3")
    assert not tune(THEIRS).warm_start
    assert [each.experiment for each in tune(OURS).warm_start] == [first.name]


def test_a_token_with_one_namespace_completes_bare_names_with_it(teams):
    stack, name = teams.stack, fresh()
    env = {"TRIMTAB_TOKEN": teams.tokens["member", THEIRS]}
    stack.cli("run", "--name", name, "--", "true", env=env)
    script = f"import trimtab\nwith trimtab.init('{name}-sdk') as job, job.step(): pass"
    with stack.spawn(sys.executable, "-c", script, env=env) as process:
        assert process.wait() == 0
    names = {job["name"] for job in stack.json("jobs", env=env)}
    assert {f"{THEIRS}/{name}", f"{THEIRS}/{name}-sdk"} <= names
    with stack.client(token=env["TRIMTAB_TOKEN"]) as member:
        assert member.job(name).name == f"{THEIRS}/{name}"
    stack.cli("delete", "job", name, env=env)


def test_a_members_trial_ends_with_its_command_and_cannot_be_resumed(teams, tmp_path):
    name, env = fresh(), {"TRIMTAB_TOKEN": teams.tokens["member", OURS]}
    words = ("tune", "--name", name, "--param", "n=1..9", "--maximize", "qps")
    command = ("--", "sh", "-c", f"echo $$ > {tmp_path}/pid; exec sleep 600")
    for option, status in (("--detach", 1), ("--parallel=2", 2)):
        refusal = teams.stack.cli(*words, option, *command, env=env, status=status).stderr
        assert "a member's" in refusal
    with teams.stack.spawn(TRIMTAB, *words, *command, env=env) as process:
        pid = wait_for(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        process.terminate()
        assert process.wait() == 1
    assert has_ended(int(pid))
    assert "cannot go on" in teams.stack.cli("resume", name, env=env, status=1).stderr
