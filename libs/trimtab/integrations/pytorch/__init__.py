"""PyTorch's steps, passes, loaders, evaluation, saves, collectives, compilations and debug modes.

`hooks` wraps PyTorch's functions and reports their calls to the `loop`, which infers the steps.
`distributed` times collectives, `graphs` marks CUDA graphs' replays, and `dynamo` hides all the
wrappers from torch.compile.
"""

from trimtab import Job
from trimtab.integrations import guarded
from trimtab.integrations.pytorch import distributed, graphs, hooks


def install(job: Job) -> None:
    guarded(hooks.install)(job)
    guarded(graphs.install)(job)
    distributed.install(job)
