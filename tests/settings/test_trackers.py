"""Real clients are told to report to a server on loopback, and a trial lets none of them."""

import os
import socket
import sys

import pytest

from tests.settings.jobs import LOOP, script, trial

pytestmark = pytest.mark.slow

# A Python that has the trackers' clients, which are no dependencies of ours.
PYTHON = os.environ.get("TRACKERS_PYTHON", sys.executable)
REPORTS = {
    "wandb": """
        settings = wandb.Settings(base_url=url, mode="online", init_timeout=10)
        wandb.login(key="0" * 40, host=url)
        run = wandb.init(project="p", mode="online", settings=settings)
        run.log({"loss": 1})
        run.finish()
    """,
    "mlflow": """
        os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
        os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = "2"
        mlflow.set_tracking_uri(url)
        mlflow.set_experiment("e")
        with mlflow.start_run() as run:
            mlflow.log_metric("loss", 1)
            mlflow.log_artifact(__file__)
        assert mlflow.MlflowClient(url).get_run(run.info.run_id).data.metrics == {"loss": 1}
    """,
    "huggingface_hub": """
        repo = huggingface_hub.create_repo("me/model", token="t").repo_id
        huggingface_hub.upload_folder(repo_id=repo, folder_path=".", run_as_future=True).result()
        huggingface_hub.HfApi(url).upload_file(path_or_fileobj=b"", path_in_repo="a", repo_id=repo)
    """,
}


@pytest.mark.parametrize("client", REPORTS)
def test_a_trial_reports_to_no_tracker(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        for name in ("HF_ENDPOINT", "WANDB_BASE_URL"):
            monkeypatch.setenv(name, url)
        _, name = script(f"import os, {client}\nurl = {url!r}", REPORTS[client], LOOP)
        result = trial([PYTHON, name], guard_files=False)
        if f"No module named '{client}'" in result.output:
            pytest.skip(f"set TRACKERS_PYTHON to a Python that has {client}")
        assert result.throughput, result.output
        assert len(result.held_back_trackers) == 1
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
