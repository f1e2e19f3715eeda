"""Which of an experiment's parameters matter."""

from collections.abc import Sequence

from trimtab_experiments.states import State
from trimtab_protos.trimtab.optimizer.v1 import ExperimentSpec, Importance, Trial

_FEWEST_TRIALS = 5
# The model's cost grows with the cube of this.
_MOST_TRIALS = 300


def importance_of(spec: ExperimentSpec, trials: Sequence[Trial]) -> Importance:
    measured = [trial for trial in trials if trial.state == State.SUCCEEDED]
    measured = measured[:: -(-len(measured) // _MOST_TRIALS) or 1]
    results = [trial.metrics[spec.objectives[0].metric] for trial in measured]
    if len(measured) < _FEWEST_TRIALS or len(set(results)) == 1 or not spec.parameters:
        return Importance(trials=len(measured))
    # Its model takes a second to import, and most services are never asked.
    from trimtab_search.bayes.importance import variance_shares

    names = [parameter.name for parameter in spec.parameters]
    values = [[trial.values[name] for trial in measured] for name in names]
    shares = variance_shares(values, results)
    return Importance(dict(zip(names, shares, strict=True)) if any(shares) else {}, len(measured))
