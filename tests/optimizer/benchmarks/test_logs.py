"""Raw logs, the parser service's routes, the Pushgateway and S3."""

import base64
import json
import subprocess

import pytest
from obstore.exceptions import BaseError
from obstore.store import S3Store
from prometheus_client.parser import text_string_to_metric_families

from tests.manifests.cpe.manifests import benchmark, items
from tests.optimizer.benchmarks import servers
from tests.optimizer.benchmarks.servers import own_optimizer, request
from tests.support.stack import free_port
from tests.support.waiting import wait_for
from trimtab_cli.local.health import accepts_connections

KEY, SECRET = "test-access-key", "test-secret-of-the-key"


def body_for(trial, **changes):
    return {
        "cluster": "local",
        "benchmark": trial.experiment.partition("/")[2],
        "job": trial.name.partition("/")[2],
        "pod": trial.benchmark.pod,
        "parser": "pairs:score",
        **changes,
    }


def answer(address, path, body, token=None):
    status, text = request(address, path, body, token)
    assert status == 200, text
    return json.loads(text)


def test_raw_parse_is_open_and_answers_as_upstream_does(stack):
    http = stack.address("optimizer-service", "http")
    log = base64.b64encode(b"score=2.5\r\n").decode()
    assert answer(http, "/raw-parse", {"parser": "pairs:score", "log": log}) == {
        "status": "OK",
        "msg": '{"score":2.5}',
        "pkey": "score",
        "pval": 2.5,
    }
    for body, message in [
        ({"parser": "nope", "log": log}, "ParserKeyNotFound"),
        ({"parser": "sysbench", "log": log}, "sysbench: "),
        ({"parser": "time", "log": "not base64!"}, "log: must be the log in base64"),
        ({"parser": ["time"]}, "parser: must be a single value"),
        (b"[1", "the request must be a JSON object"),
    ]:
        reply = answer(http, "/raw-parse", body)
        assert (reply["status"], reply["pkey"], reply["pval"]) == ("ERROR", "", -1)
        assert reply["msg"].startswith(message)
    pattern = {"parser": r"regex:=(\S+)", "log": log}
    assert request(http, "/raw-parse", pattern)[0] == 401
    assert answer(http, "/raw-parse", pattern, stack.token("reader"))["pval"] == 2.5


def test_stored_logs_need_the_reader_token(stack, client, name):
    (trial,) = client.apply(benchmark(name, "echo score=3"), wait=True)[0].trials
    http, reader = stack.address("optimizer-service", "http"), stack.token("reader")
    for path in ("/parse", "/log", "/push"):
        assert request(http, path, body_for(trial))[0] == 401
        assert request(http, path, body_for(trial), stack.token("trainer"))[0] == 403
    assert answer(http, "/log", body_for(trial), reader)["msg"] == "score=3\n"
    assert answer(http, "/parse", body_for(trial), reader)["pval"] == 3
    assert answer(http, "/push", body_for(trial), reader)["pval"] == 3
    assert "no raw log" in answer(http, "/log", body_for(trial, pod="other"), reader)["msg"]
    (stack.home / "outside.log").write_text("not a raw log")
    outside = body_for(trial, benchmark="..", cluster=".", job=".", pod="outside")
    assert answer(http, "/log", outside, reader)["msg"].startswith("benchmark: '..' must start")


def test_results_are_pushed_to_a_real_pushgateway(stack, name, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    command = [servers.pushgateway(), f"--web.listen-address={address}", "--persistence.file="]

    def pushed():
        families = text_string_to_metric_families(request(address, "/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return {s.labels["size"]: s.value for s in samples if s.name == "pairs_score_val"}

    with own_optimizer(stack, PUSHGATEWAY_URL=address) as (client, http):
        with servers.running(command, tmp_path):
            wait_for(lambda: request(address, "/-/ready")[0] == 200, ignoring=OSError)
            file = benchmark(name, "echo score=3", iteration={"iterations": items(size=["a/b"])})
            (trial,) = client.apply(file, wait=True)[0].trials
            assert pushed() == {"a/b": 3}
            answer(http, "/push", body_for(trial, labels={"size": "c"}), stack.token("reader"))
            assert pushed() == {"a/b": 3, "c": 3}
        (later,) = client.announce_builds(name, "v2", wait=True)
        assert later.state == "succeeded"
        assert any("Pushgateway cannot be reached" in note for note in later.notes)


@pytest.fixture
def s3(tmp_path):
    """A SeaweedFS with the bucket `logs`. Yields its process, its URL and the bucket."""
    weed = servers.seaweedfs()
    roles = ("master", "volume", "filer", "s3")
    ports = {f"{role}.port{kind}": free_port() for role in roles for kind in ("", ".grpc")}
    command = [weed, "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={tmp_path}"]
    command += ["-master.telemetry=false", "-master.peers=none", "-s3.port.iceberg=0"]
    command += ["-master.volumeSizeLimitMB=16", "-volume.minFreeSpace=0"]
    command += [f"-{flag}={port}" for flag, port in ports.items()]
    keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    url = f"http://127.0.0.1:{ports['s3.port']}"
    bucket = S3Store(
        "logs",
        endpoint=url,
        region="us-east-1",
        access_key_id=KEY,
        secret_access_key=SECRET,
        client_options={"allow_http": True},
        retry_config={"max_retries": 0},
    )
    master = f"-master=127.0.0.1:{ports['master.port']}.{ports['master.port.grpc']}"

    def takes_objects():
        """The port opens before the server can make a bucket, or has a volume to write to."""
        subprocess.run([weed, "shell", master], input=b"s3.bucket.create -name logs\n", check=True)
        return bucket.put("probe", b"probe")

    with servers.running(command, tmp_path, **keys) as process:
        wait_for(lambda: accepts_connections(f"127.0.0.1:{ports['s3.port']}"))
        wait_for(takes_objects, ignoring=(BaseError, OSError), pause=0.5)
        yield process, url, bucket


def test_raw_logs_go_to_a_real_s3_server_and_to_disk_when_it_is_down(stack, name, s3, tmp_path):
    server, url, bucket = s3
    settings = {
        "CLUSTER_ID": "lab",
        "CPE_COS_LOG_SERVICE_ENDPOINT": url,
        "CPE_COS_LOG_RAW_BUCKET": "logs",
        "TRIMTAB_S3_ACCESS_KEY_ID": KEY,
        "TRIMTAB_S3_SECRET_ACCESS_KEY": SECRET,
        "TRIMTAB_RAW_LOGS_DIR": str(disk := tmp_path / "fallback"),
    }
    with own_optimizer(stack, **settings) as (client, http):
        (trial,) = client.apply(benchmark(name, "echo score=3 other=4"), wait=True)[0].trials
        body, reader = body_for(trial, cluster="lab"), stack.token("reader")
        key = "{benchmark}/lab/{job}/{pod}.log".format(**body)
        assert (trial.notes, disk.exists()) == ([], False)
        assert bytes(bucket.get(key).bytes()) == b"score=3 other=4\n"
        assert answer(http, "/parse", body, reader)["pval"] == 3
        assert "no raw log" in answer(http, "/log", {**body, "pod": "other"}, reader)["msg"]
        assert client.reparse(name, "pairs:other").parsed == 1

        server.kill()
        server.wait()
        (later,) = client.announce_builds(name, "v2", wait=True)
        assert (later.state, later.best.metrics) == ("succeeded", {"other": 4})
        assert any("raw logs are on disk" in note for note in later.notes)
        assert (disk / later.trials[1].benchmark.log_key).read_text() == "score=3 other=4\n"


def test_a_bucket_without_its_keys_is_refused_at_start(stack):
    settings = {
        "TRIMTAB_MONGO_URL": stack.mongo_url,
        "TRIMTAB_NATS_URL": stack.nats_url,
        "TRIMTAB_S3_BUCKET": "logs",
        "TRIMTAB_S3_ENDPOINT": f"http://127.0.0.1:{free_port()}",
    }
    with stack.spawn(*servers.OPTIMIZER_SERVICE, env=settings, stderr=subprocess.PIPE) as process:
        assert "TRIMTAB_S3_ACCESS_KEY_ID, TRIMTAB_S3_SECRET" in process.communicate(timeout=60)[1]
        assert process.returncode == 2
