"""TLS and mutual TLS, on every listener and from every client, with real certificates."""

import json
import sys
from dataclasses import replace
from functools import partial
from http.client import HTTPException
from urllib.parse import urlsplit

import grpc
import pytest
import yaml

import trimtab
from tests.security.processes import processes_of
from tests.support import ROOT, raw_grpc
from tests.support.certificates import Authority, openssl
from tests.support.inline import InlineShell
from tests.support.secured import get
from tests.support.stack import TRIMTAB, Shell, Stack, free_port
from tests.support.waiting import wait_for
from trimtab.errors import InvalidInputError, UnauthenticatedError, UnavailableError
from trimtab_cli.local.health import service_checks
from trimtab_core import tls

HEALTH = "/grpc.health.v1.Health/Check"
CLUSTERD = "/TrainingDataTrace/GetTrainingDataTraceSwitch"
DEAD_LETTERS = "/trimtab.operations.v1.Operations/ListDeadLetters"
# Loopback, in a spelling that the services do not recognise, so they act as on any other address.
ELSEWHERE = "127.1"


def listeners(stack, *uses):
    processes = processes_of(stack).values()
    return [process[use] for process in processes for use in uses if process.get(use)]


def test_every_grpc_port_needs_a_certificate_of_the_authority(secured, stranger):
    good, token = secured.client_tls, secured.token()
    addresses = listeners(secured, "grpc", "results", "katib")
    assert len(addresses) == 6
    for address in addresses:
        assert raw_grpc.call(address, HEALTH, {}, tls=good) == {1: 1}
        code, text = raw_grpc.refusal(address, HEALTH, {}, token, tls=trimtab.Tls(good.ca_file))
        assert code == grpc.StatusCode.UNAUTHENTICATED
        assert "client certificate" in text
        for bad in (None, replace(stranger, ca_file=good.ca_file), stranger):
            code, _ = raw_grpc.refusal(address, HEALTH, {}, token, tls=bad)
            assert code == grpc.StatusCode.UNAVAILABLE
        # A certificate does not stand in for the token.
        code, text = raw_grpc.refusal(address, DEAD_LETTERS, {}, tls=good)
        assert (code, "token" in text) == (grpc.StatusCode.UNAUTHENTICATED, True)


def test_every_http_port_needs_one_too_except_for_its_probes(secured, stranger):
    good = secured.client_tls
    anonymous, token = trimtab.Tls(good.ca_file), f"Bearer {secured.token('reader')}"
    addresses = listeners(secured, "http")
    assert len(addresses) == 5
    for address in addresses:
        assert get(address, "/metrics", good, Authorization=token)[0] == 200
        status, text, _ = get(address, "/metrics", anonymous, Authorization=token)
        assert (status, "client certificate" in text) == (401, True)
        assert [get(address, probe, anonymous)[0] for probe in ("/livez", "/readyz")] == [200, 200]
        for bad in (None, replace(stranger, ca_file=good.ca_file)):
            with pytest.raises((OSError, HTTPException)):
                get(address, "/livez", bad)


def test_a_trainer_elsewhere_reports_and_follows_switches(secured, name, tmp_path):
    elsewhere = Shell(
        TRIMTAB_HOME=str(tmp_path),
        TRIMTAB_TOKEN=secured.token("trainer"),
        **secured.addresses,
        **tls.as_variables(secured.client_tls),
    )
    trainer = [sys.executable, ROOT / "tests/support/trainer.py"]
    shell = InlineShell(secured)
    with elsewhere.spawn(TRIMTAB, "run", "--name", name, "--", *trainer) as running:
        running.stdout.readline()
        wait_for(lambda: shell.cli("jobs", name, status=None).returncode == 0)
        # switch-service and brain-service each call the collector for these.
        shell.cli("trace", "on", name)
        with secured.client() as client:
            wait_for(lambda: client.job(name).run.progress.spans, ignoring=AttributeError)
        assert json.loads(running.communicate()[0])["dropped"] == 0
        assert running.returncode == 0
    wait_for(lambda: shell.json("advise", name)["memory_bytes"], ignoring=AssertionError)
    with secured.client() as client:
        wait_for(lambda: ended(client, name))


def ended(client, job):
    return list(client.events(since_seconds=600, follow=False, event_type="job.ended", subject=job))


def test_the_console_signs_in_over_tls_and_reaches_the_services(secured, name):
    secured.cli("run", "--name", name, "--", "true")
    link = urlsplit(InlineShell(secured).json("console")["console_link"])
    assert link.scheme == "https"
    cookie = get(link.netloc, f"{link.path}?{link.query}", secured.client_tls)[2]["Set-Cookie"]
    assert "Secure" in cookie
    status, page, _ = get(link.netloc, "/jobs", secured.client_tls, Cookie=cookie.split(";")[0])
    assert (status, name in page) == (200, True)


def test_a_trial_saves_its_result(secured, name):
    source = (
        "import asyncio, os; from trimtab_cli.load.trial import Trial;"
        "space, name = os.environ['TRIMTAB_TRIAL'].split('/');"
        "trial = Trial.find({**os.environ, 'Namespace': space, 'TrialName': name});"
        # With no home to find the files in, as for a service that `trimtab up` did not start.
        "os.environ['TRIMTAB_HOME'] = '/nonexistent';"
        "asyncio.run(trial.save({'qps': 7}, patience=60))"
    )
    tune = ["tune", "--param", "n=1,2", "--trials", 1, "--maximize", "qps", "--"]
    done = secured.json(*tune, sys.executable, "-c", source, "{n}")
    assert done["best"]["metrics"]["qps"] == 7


def test_a_client_says_why_it_was_refused(secured, stack, stranger, tmp_path, monkeypatch):
    monkeypatch.setenv("TRIMTAB_HOME", str(tmp_path))
    good, address = secured.client_tls, secured.address("metrics-collector")
    for where, files, error, words in [
        (address, None, UnavailableError, "if it uses TLS, set TRIMTAB_TLS_CA_FILE"),
        (address, stranger, UnavailableError, "not trusted .* set TRIMTAB_TLS_CA_FILE"),
        (address, replace(good, ca_file=None), UnavailableError, "not trusted"),
        (address.replace("127.0.0.1", "localhost"), good, UnavailableError, "another name.*localh"),
        (address, trimtab.Tls(good.ca_file), UnauthenticatedError, "set TRIMTAB_TLS_CERT_FILE"),
        (address, replace(stranger, ca_file=good.ca_file), UnavailableError, "may not trust"),
        (stack.address("metrics-collector"), good, UnavailableError, "not use TLS"),
        (address, trimtab.Tls(tmp_path / "none"), InvalidInputError, "CA_FILE: cannot read"),
    ]:
        with (
            trimtab.Client(addresses={"collector": where}, token=secured.token(), tls=files) as to,
            pytest.raises(error, match=words),
        ):
            to.jobs()


def test_a_client_takes_up_a_renewed_certificate(secured, tmp_path):
    files = secured.authority.issue("renewed", days=-1)
    addresses = {"collector": secured.address("metrics-collector")}
    with trimtab.Client(addresses=addresses, token=secured.token(), tls=files) as client:
        with pytest.raises(UnavailableError):
            client.jobs()
        secured.authority.issue("renewed")
        assert isinstance(client.jobs(), list)


def test_status_from_elsewhere_gives_the_health_or_the_obstacle(secured, tmp_path):
    elsewhere = InlineShell(Shell(TRIMTAB_HOME=str(tmp_path), **secured.addresses))
    trusted = tls.as_variables(secured.client_tls)
    found = wait_for(lambda: elsewhere.json("status", env=trusted), ignoring=AssertionError)
    found = found["processes"]
    assert [process["healthy"] for process in found.values()] == [True] * 4
    assert "TRIMTAB_TLS_CA_FILE" in elsewhere.cli("status", status=1).stderr


def test_beyond_loopback_the_compatible_apis_need_mutual_tls_or_the_setting(secured, name):
    secured.cli("run", "--name", name, "--", "true")
    one_way, anonymous = {tls.CLIENT_CA_FILE: ""}, trimtab.Tls(secured.authority.file)
    beyond = f"--listen-host={ELSEWHERE}"
    with (
        secured.another_service(beyond, **one_way) as closed,
        secured.another_service(beyond, "--open-compatible-apis", **one_way) as opened,
        secured.another_service(beyond, "--open-compatible-apis") as both,
        secured.another_service(beyond) as mutual,
    ):
        for each in (closed, opened, both, mutual):
            wait_for(lambda each=each: service_checks(each.http, anonymous).get("serving"))
        ask = CLUSTERD, {1: name}
        assert raw_grpc.call(opened.grpc, *ask, tls=anonymous)
        assert raw_grpc.call(mutual.grpc, *ask, tls=secured.client_tls)
        assert raw_grpc.call(closed.grpc, *ask, secured.token("trainer"), tls=anonymous)
        assert "mutual TLS" in raw_grpc.refusal(closed.grpc, *ask, tls=secured.client_tls)[1]
        for each in (mutual, both):
            assert "client certificate" in raw_grpc.refusal(each.grpc, *ask, tls=anonymous)[1]


def test_the_log_says_why_mongodb_or_nats_cannot_be_used(secured, stranger):
    plain = dict.fromkeys(("tls", "tlsCAFile", "tlsCertificateKeyFile"))
    no_certificate = {"TRIMTAB_NATS_CERT_FILE": "", "TRIMTAB_NATS_KEY_FILE": ""}
    for mongo, words in [
        ({"tlsCAFile": stranger.ca_file}, "certificate verify failed"),
        ({"host": "localhost"}, "Hostname mismatch"),
        (plain, "closed.*TLS options"),
    ]:
        with secured.another_service(TRIMTAB_MONGO_URL=secured.mongo_url_with(**mongo)) as waiting:
            waiting.wait_for_words(words)
    for changes, words in [
        ({"TRIMTAB_NATS_CA_FILE": str(stranger.ca_file)}, "NATS.*certificate verify failed"),
        ({"TRIMTAB_NATS_URL": secured.nats_url.replace("127.0.0.1", "localhost")}, "mismatch"),
        (no_certificate, "NATS.*certificate"),
    ]:
        with secured.another_service(**changes) as waiting:
            waiting.wait_for_words(words)
            assert not wait_for(partial(service_checks, waiting.http, secured.client_tls))["nats"]


def test_a_tls_url_does_not_fall_back_to_a_nats_without_tls(secured, stack):
    no_files = {f"TRIMTAB_NATS_{kind}_FILE": "" for kind in ("CA", "CERT", "KEY")}
    url = stack.nats_url.replace("nats://", "tls://")
    with secured.another_service(TRIMTAB_NATS_URL=url, **no_files) as waiting:
        waiting.wait_for_words("NATS.*SecureConnWanted")
        checks = wait_for(lambda: service_checks(waiting.http, secured.client_tls))
        assert not checks["nats"]


@pytest.mark.slow
def test_files_that_cannot_work_are_named(tmp_path, stranger):
    authority = Authority(tmp_path / "authority")
    good, missing = authority.issue("good"), tmp_path / "missing"
    locked, binary = tmp_path / "locked.key", tmp_path / "binary.crt"
    openssl("pkey", "-in", good.key_file, "-aes256", "-passout", "pass:word", "-out", locked)
    openssl("x509", "-in", good.cert_file, "-outform", "DER", "-out", binary)
    key = good.key_file.read_text()
    for own, client_ca, words in [
        (replace(good, cert_file=missing), None, "TLS_CERT_FILE: cannot read .*missing"),
        (replace(good, key_file=missing), None, "TLS_KEY_FILE: cannot read .*missing"),
        (replace(good, ca_file=good.key_file), None, "TLS_CA_FILE: .* not hold a certificate"),
        (good, missing, "TLS_CLIENT_CA_FILE: cannot read"),
        (replace(good, cert_file=binary), None, "TLS_CERT_FILE: .* in PEM form"),
        (replace(good, key_file=stranger.key_file), None, "TLS_KEY_FILE: .*mismatch"),
        (replace(good, key_file=None), None, "TLS_KEY_FILE: .* private key"),
        (replace(good, key_file=locked), None, "TLS_KEY_FILE: .* passphrase"),
        (
            replace(good, key_file=key),
            None,
            "TLS_KEY_FILE: must be a file's path, and not its content$",
        ),
        (replace(good, cert_file=None), None, "TLS_KEY_FILE: needs TRIMTAB_TLS_CERT_FILE"),
        (trimtab.Tls(), good.ca_file, "TLS_CLIENT_CA_FILE: needs TRIMTAB_TLS_CERT_FILE"),
        (trimtab.Tls(good.ca_file), None, "TLS_CA_FILE: the services need"),
        (authority.issue("old", days=-1), None, "TLS_CERT_FILE: .*expired"),
        (authority.issue("far", hosts="DNS:far"), None, "TLS_CERT_FILE: .*127.0.0.1.*mismatch"),
        (replace(good, ca_file=stranger.ca_file), None, "TLS_CERT_FILE: .*issuer"),
        (authority.issue("server", uses="serverAuth"), good.ca_file, "as a client's.*purpose"),
    ]:
        with pytest.raises(InvalidInputError, match=words):
            tls.Listening(own, client_ca).check_among_peers("127.0.0.1")
    for own in (good, trimtab.Tls(good.ca_file, authority.folder / "good.pem")):
        tls.Listening(own, good.ca_file).check_among_peers("127.0.0.1")


def test_a_bad_file_stops_the_start(secured, tmp_path):
    for variable, value in [
        (tls.KEY_FILE, "missing"),
        ("TRIMTAB_NATS_CA_FILE", "missing"),
        ("TRIMTAB_MONGO_URL", secured.mongo_url_with(tlsCAFile="missing")),
    ]:
        with secured.another_service(**{variable: value}) as failing:
            assert failing.process.wait() == 2
            assert failing.log().startswith(f"switch-service: {variable}: ")
    far = tls.as_variables(secured.authority.issue("far", hosts="DNS:far"))
    assert "127.0.0.1" in Stack(tmp_path, **far).cli("up", "--detach", status=2).stderr


@pytest.mark.server
def test_one_way_tls_with_relative_paths_and_the_local_servers(tmp_path, name):
    Authority(tmp_path).issue("own", uses="serverAuth")
    files = {tls.CA_FILE: "ca.crt", tls.CERT_FILE: "own.crt", tls.KEY_FILE: "own.key"}
    stack = Stack(tmp_path / "home")
    try:
        started = stack.json("up", "--detach", "--free-ports", env=files, cwd=tmp_path)
        assert started["console_link"].startswith("https://")
        stack.cli("run", "--name", name, "--", "true")
        assert [job["name"] for job in InlineShell(stack).json("jobs")] == [name]
        anonymous = trimtab.Tls(tmp_path / "ca.crt")
        assert raw_grpc.call(stack.address("brain-service"), HEALTH, {}, tls=anonymous) == {1: 1}
    finally:
        stack.down()


def test_the_two_prometheus_configurations_differ_only_in_tls():
    plain, secure = (
        yaml.safe_load((ROOT / "prometheus" / name).read_text())
        for name in ("prometheus.yml", "prometheus.tls.yml")
    )
    for job in secure["scrape_configs"]:
        if "static_configs" in job:
            assert (job.pop("scheme"), bool(job.pop("tls_config"))) == ("https", True)
        for discovery in job.get("http_sd_configs", ()):
            assert discovery.pop("tls_config")
            discovery["url"] = "http://" + discovery["url"].removeprefix("https://")
    assert secure == plain


def test_the_health_check_for_compose_tells_ready_from_not(secured):
    described = yaml.safe_load((ROOT / "docker-compose.tls.yml").read_text())
    _, *check = described["services"]["switch-service"]["healthcheck"]["test"]

    def passes(address):
        port = {"TRIMTAB_HTTP_PORT": address.rpartition(":")[2]}
        with secured.spawn(*(word.replace("$$", "$") for word in check), env=port) as checking:
            return checking.wait() == 0

    wait_for(lambda: passes(secured.address("switch-service", "http")), pause=1)
    with secured.another_service(TRIMTAB_MONGO_URL=f"mongodb://127.0.0.1:{free_port()}") as waiting:
        wait_for(lambda: service_checks(waiting.http, secured.client_tls))
        assert not passes(waiting.http)
