"""Fetches the stored experiments that a search starts from, which are of its own namespace."""

from trimtab_experiments.spec import spec_of
from trimtab_optimizer.engine.context import Context, patiently
from trimtab_optimizer.tuning.decisions import warm_start
from trimtab_protos.trimtab.optimizer.v1 import Experiment


async def history_for(context: Context, experiment: Experiment) -> list[warm_start.Earlier]:
    spec = spec_of(experiment)

    async def fetch() -> list[warm_start.Earlier]:
        names = [parameter.name for parameter in spec.parameters]
        candidates = await context.experiments.latest_with(
            experiment.name.partition("/")[0], names, warm_start.CANDIDATES
        )
        history = []
        for other in warm_start.choose(experiment, candidates):
            trials = await context.trials.of(other.uid, limit=warm_start.MOST_TRIALS_EACH)
            history.append(warm_start.as_history(spec, other, trials))
        return history

    return await patiently(fetch)
