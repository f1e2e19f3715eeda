"""Real clients are told to report to a server on loopback, and a trial lets none of them."""

import socket

import pytest

from tests.frameworks.environment import PYTHON
from tests.settings.jobs import killed_halfway, script, snapshot, trial

REPORTS = """
import os, sys, time, huggingface_hub, mlflow, trimtab, wandb
url = sys.argv[1]
wandb.login(key="0" * 40, host=url)
settings = wandb.Settings(base_url=url, mode="online", init_timeout=10)
board = wandb.init(project="p", mode="online", settings=settings)

os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = "2"
mlflow.set_tracking_uri(url)
mlflow.set_experiment("e")
run = mlflow.start_run()

repo = huggingface_hub.create_repo("me/model", token="t").repo_id
job = trimtab.init()
for step in range(10**6):
    with job.step():
        board.log({"loss": step})
        mlflow.log_metric("loss", step)
        mlflow.log_artifact(__file__)
        assert mlflow.MlflowClient(url).get_run(run.info.run_id).data.metrics == {"loss": step}
        huggingface_hub.upload_folder(repo_id=repo, folder_path=".", run_as_future=True).result()
        huggingface_hub.HfApi(url).upload_file(path_or_fileobj=b"", path_in_repo="a", repo_id=repo)
    if step == 8:
        print("halfway", os.getpid(), flush=True)
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Fails the test if the job has left a file, or has so much as connected to its server."""
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        for name in ("HF_ENDPOINT", "WANDB_BASE_URL", "MLFLOW_TRACKING_URI"):
            monkeypatch.setenv(name, url)
        words = [str(PYTHON), script(REPORTS)[1], url]
        before = snapshot(tmp_path)
        yield words
        assert snapshot(tmp_path) == before
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_trial_reports_to_no_tracker(command):
    result = trial(command)
    assert result.throughput, result.output
    assert result.held_back_trackers == ["MLflow", "Weights & Biases", "the Hugging Face Hub"]


@pytest.mark.parametrize("victim", ["supervisor", "job"])
def test_a_trial_that_is_killed_halfway_reports_to_no_tracker(command, victim):
    assert "Traceback" not in killed_halfway(command, victim)
