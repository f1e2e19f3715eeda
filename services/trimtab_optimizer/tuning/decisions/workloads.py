"""What one trial of an experiment runs, for each kind of experiment."""

from dataclasses import replace

from trimtab_core.terms import switches
from trimtab_experiments.spec import most_at_once, spec_of
from trimtab_experiments.workload import Pod, Workload
from trimtab_manifests.morphling.objects import workload_of
from trimtab_optimizer.tuning.decisions.commands import container_for
from trimtab_protos.trimtab.optimizer.v1 import Caller, Experiment
from trimtab_search.space import Values


def workload_for(experiment: Experiment, trial: str, values: Values, caller: Caller) -> Workload:
    spec = spec_of(experiment)
    if spec.command is None:
        workload = workload_of(experiment, trial, values)
    else:
        container = container_for(spec.command, values, switches(spec.parameters))
        workload = Workload(trial, experiment.uid, Pod([container]))
    return replace(
        workload,
        parallel=most_at_once(spec),
        oversubscribe=spec.oversubscribe,
        caller=caller,
        images=spec.images,
    )
