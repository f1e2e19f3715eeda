"""The table of runners, from which TRIMTAB_RUNNER chooses."""

from typing import Any, Literal

from pydantic import Field, create_model

from trimtab_optimizer.runners.backend import Backend
from trimtab_optimizer.runners.docker.backend import DockerBackend
from trimtab_optimizer.runners.kubernetes.backend import KubernetesBackend
from trimtab_optimizer.runners.local.backend import LocalBackend
from trimtab_optimizer.settings import OptimizerSettings

BACKENDS: dict[str, type[Backend[Any]]] = {
    "local": LocalBackend,
    "docker": DockerBackend,
    "kubernetes": KubernetesBackend,
}


def all_settings() -> type[OptimizerSettings]:
    """One class with the settings of every runner, which accepts only their names as `runner`."""
    bases = dict.fromkeys(backend.settings_type for backend in BACKENDS.values())
    default = OptimizerSettings.model_fields["runner"].default
    names: Any = Literal[tuple(BACKENDS)]
    choice = Field(default, description=f"Where trials run: {', '.join(BACKENDS)}.")
    return create_model(
        "AllSettings",
        # Python wants a subclass listed before its parent.
        __base__=tuple(sorted(bases, key=lambda base: -len(base.__mro__))),
        runner=(names, choice),
    )
