"""The jobs of `benchmarks.diff`, each with the regressions that it is given."""

from dataclasses import replace

from benchmarks.harness.cases import Case

SIZE = 0.2


def _job(healthy: Case, rank: int | None = None, **functions: str) -> tuple[Case, ...]:
    """The healthy case, and then one for each fault, with the function that must be named."""
    faulty = (
        replace(healthy, fault=fault, size=SIZE, rank=rank, function=function)
        for fault, function in functions.items()
    )
    return (healthy, *faulty)


JOBS = {
    "torch": _job(
        Case("torch", flags="--eval-every 60 --save-every 80"),
        python_metric="token_accuracy",
        python_in_forward="build_mask",
    ),
    "workers": _job(Case("torch", flags="--workers 1"), slow_collate="pad_batch"),
    "ddp": _job(Case("ddp"), rank=1, histograms="log_histograms"),
    "lightning": _job(Case("lightning"), weight_average="update_average"),
    "trainer": _job(Case("trainer"), slow_collate="pad_batch"),
    "jax": _job(Case("jax"), slow_getitem="augment"),
    "numpy": _job(
        Case("numpy"), slow_store="fetch", more_augmentation="augment", more_layers="project"
    ),
    "one-function": _job(Case("numpy", flags="--preloaded"), more_layers="project"),
}
