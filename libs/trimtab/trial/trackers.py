"""Keeps a trial from reporting to experiment trackers, whatever the script asks of them.

What a tracker writes to disk, as TensorBoard does, is thrown away with the trial's other files.
This file deals with their servers. If a tracker has changed so that it cannot be silenced, its
import fails, and the trial with it.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any
from urllib.parse import urlparse

from trimtab.integrations import after_import
from trimtab.integrations._wrapping import intercept, replace
from trimtab.settings.hooks import before_call, on_variable

# These hold whatever the script sets, and reach the programs that it starts.
VARIABLES = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "DVC_STUDIO_OFFLINE": "true",
    "DVC_EXP_AUTO_PUSH": "false",
    **{f"TRACKIO_{name}": "" for name in ("SPACE_ID", "DATASET_ID", "BUCKET_ID")},
    **{f"TRACKIO_{name}": "" for name in ("SERVER_URL", "WEBHOOK_URL")},
}
_HUB_WRITES = ("create_", "upload_", "preupload_", "delete_", "update_", "move_", "super_squash")
_HUB_BUCKET_WRITES = ("batch_bucket_files", "sync_bucket", "copy_files")


def silence_trackers(folder: str, tell: Callable[[str], None]) -> None:
    """`folder` takes what would have gone to a server, and `tell` hears each tracker's name."""
    for name, value in VARIABLES.items():
        on_variable(name, functools.partial(lambda kept, asked: kept, value))
    silencers: dict[str, tuple[str, Callable[[Any], None]]] = {
        "wandb": ("Weights & Biases", _wandb),
        "mlflow": ("MLflow", functools.partial(_mlflow, folder)),
        "comet_ml": ("Comet", _comet),
        "neptune": ("Neptune", lambda neptune: _neptune(neptune, "debug")),
        "neptune_scale": ("Neptune", lambda neptune: _neptune(neptune, "disabled")),
        "clearml": ("ClearML", _clearml),
        "aim": ("Aim", functools.partial(_aim, folder)),
        "dvclive": ("DVCLive", lambda dvclive: None),
        "trackio": ("trackio", _trackio),
    }

    def silence(module: str) -> None:
        name, silencer = silencers[module]
        # A script's own folder of runs, such as ./wandb, can be imported as an empty package.
        if getattr(sys.modules[module], "__file__", None):
            silencer(sys.modules[module])
            tell(name)

    for module in silencers:
        after_import(module, functools.partial(silence, module))
    after_import("huggingface_hub.hf_api", functools.partial(_hub, tell))


def _force(owner: Any, name: str, **values: object) -> None:
    """Gives each call these arguments. The function must take the first, and may lack the rest."""
    parameters = inspect.signature(getattr(owner, name)).parameters
    rest = next((p.name for p in parameters.values() if p.kind is p.VAR_KEYWORD), None)
    first = next(iter(values))
    if first not in parameters and rest is None:
        raise RuntimeError(f"trimtab: a trial cannot silence this version of {owner.__name__}")

    def change(arguments: dict[str, Any]) -> None:
        arguments.update({key: value for key, value in values.items() if key in parameters})
        if first not in parameters and rest is not None:
            arguments[rest] = {**arguments.get(rest, {}), first: values[first]}

    before_call(owner, name, change)


def _wandb(wandb: Any) -> None:
    def refuse(original: Any, /, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError("trimtab: a trial may not start or join a sweep; run the job alone")

    _force(wandb, "init", mode="disabled")
    intercept(wandb, "login", lambda *args, **kwargs: True)
    for name in ("sweep", "agent"):
        intercept(wandb, name, refuse)


def _mlflow(folder: str, mlflow: Any) -> None:
    """Even a local database is replaced, since its experiments may keep artifacts on a server."""

    def local_store(original: Any, registry: Any, uri: str, *args: Any, **kwargs: Any) -> Any:
        local = f"file://{folder}/mlflow"
        others = (local if each == uri else each for each in args)
        return original(registry, local, *others, **kwargs)

    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "MLFLOW_TRACE_STORE_URI"):
        os.environ.pop(name, None)
    registries = sys.modules["mlflow.tracking.registry"].StoreRegistry.__subclasses__()
    if None in [
        replace("_get_store_with_resolved_uri", functools.partial(_bound, local_store), each)
        for each in registries
        if each.__name__ in ("TrackingStoreRegistry", "ModelRegistryStoreRegistry")
    ]:
        raise RuntimeError("trimtab: a trial cannot silence this version of mlflow")


def _bound(handler: Callable[..., Any], original: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        return handler(original, *args, **kwargs)

    call.__dict__["cache_clear"] = getattr(original, "cache_clear", None)
    return call


def _comet(comet: Any) -> None:
    for experiment in (comet.Experiment, comet.ExistingExperiment):
        _force(experiment, "__init__", disabled=True)
    if hasattr(comet, "start"):
        _force(comet, "start", online=False)


def _neptune(neptune: Any, mode: str) -> None:
    for name in ("Run", "Model", "ModelVersion", "Project"):
        if hasattr(neptune, name):
            _force(getattr(neptune, name), "__init__", mode=mode)


def _clearml(clearml: Any) -> None:
    clearml.Task.set_offline(True)
    clearml.Task.set_offline = staticmethod(lambda *args, **kwargs: None)


def _aim(folder: str, aim: Any) -> None:
    def change(arguments: dict[str, Any]) -> None:
        for name in ("repo", "path"):
            if urlparse(str(arguments.get(name))).scheme == "aim":
                arguments[name] = folder

    before_call(aim.Run, "__init__", change)
    before_call(aim.Repo, "__init__", change)


def _trackio(trackio: Any) -> None:
    remotes = ("dataset_id", "bucket_id", "server_url", "webhook_url")
    _force(trackio, "init", space_id=None, **dict.fromkeys(remotes))


def _hub(tell: Callable[[str], None]) -> None:
    """Downloads go on. Each call that would write answers as if it had."""
    module = sys.modules["huggingface_hub.hf_api"]

    def pretend(name: str, original: Any, /, api: Any, *args: Any, **kwargs: Any) -> Any:
        tell("the Hugging Face Hub")
        repo = kwargs.get("repo_id") or (args[0] if name == "create_repo" else "trial/trial")
        url, answer = f"{api.endpoint}/{repo}", None
        if name == "create_repo":
            answer = module.RepoUrl(url, api.endpoint)
        elif name.startswith(("upload_", "create_commit", "delete_f")):
            answer = module.CommitInfo(f"https://huggingface.co/{repo}/commit/0", "", "", "0")
        if not kwargs.get("run_as_future"):
            return answer
        future: Future[Any] = Future()
        future.set_result(answer)
        return future

    for name in list(vars(module.HfApi)):
        if name.startswith((*_HUB_WRITES, *_HUB_BUCKET_WRITES)):
            intercept(module.HfApi, name, functools.partial(pretend, name))
            # The module's functions are the methods of one client, bound as it was imported.
            if hasattr(module, name):
                setattr(module, name, getattr(module.api, name))
