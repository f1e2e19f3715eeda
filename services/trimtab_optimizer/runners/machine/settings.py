"""The settings that the local and Docker runners share."""

from pydantic import Field

from trimtab_optimizer.settings import OptimizerSettings


class MachineSettings(OptimizerSettings):
    trial_gpus: str | None = Field(
        None,
        description="The GPUs that trials may have, such as 0,1. If unset, those in "
        "CUDA_VISIBLE_DEVICES, or else all.",
    )
