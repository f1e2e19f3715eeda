"""What one trial of an experiment runs, for each kind of experiment."""

from trimtab_optimizer.engine.runner import Pod, Workload
from trimtab_optimizer.experiments.commands import container_for
from trimtab_optimizer.experiments.space import Values
from trimtab_optimizer.experiments.spec import spec_of
from trimtab_protos.trimtab.optimizer.v1 import Caller, Experiment


def workload_for(experiment: Experiment, trial: str, values: Values, caller: Caller) -> Workload:
    spec = spec_of(experiment)
    assert spec.command is not None
    return Workload(
        trial=trial,
        experiment_uid=experiment.uid,
        main=Pod([container_for(spec.command, values)]),
        parallel=min(spec.parallel, spec.max_trials),
        oversubscribe=spec.oversubscribe,
        caller=caller,
    )
