"""All that depends on where trials run."""

from collections.abc import Callable
from dataclasses import dataclass, field

from trimtab_optimizer.benchmarks.lifecycle import BenchmarkLifecycle
from trimtab_optimizer.benchmarks.log_shelves import Shelf
from trimtab_optimizer.benchmarks.node_tuning import NodeTuner, NoTuning
from trimtab_optimizer.benchmarks.operator_records import OperatorRecords
from trimtab_optimizer.engine.execution import Context
from trimtab_optimizer.engine.runner import Custodian, Runner
from trimtab_optimizer.submissions.applying import Resources, Submissions

TakeManifests = Callable[[Context, Submissions, BenchmarkLifecycle, OperatorRecords], None]


@dataclass(frozen=True)
class Site:
    runner: Runner
    custodian: Custodian
    shelf: Shelf
    tuner: NodeTuner = field(default_factory=NoTuning)
    resources: Resources | None = None
    # Starts to take in the cluster's resources. No other runner may be given those, since their
    # authors hold no token, and it would run their commands with the service's own rights.
    take_manifests: TakeManifests | None = None
