"""Which of an experiment's parameters matter. Importing this takes a second, so do it late."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trimtab_experiments.states import SUCCEEDED
from trimtab_protos.trimtab.optimizer.v1 import ExperimentSpec, Importance, Trial
from trimtab_search.bayes.importance import variance_shares
from trimtab_search.space import magnitude

_FEWEST_TRIALS = 5
# The model's cost grows with the cube of this.
_MOST_TRIALS = 300
_MOST_CATEGORIES = 32


def importance_of(spec: ExperimentSpec, trials: Sequence[Trial]) -> Importance:
    measured = [trial for trial in trials if trial.state == SUCCEEDED]
    measured = measured[:: -(-len(measured) // _MOST_TRIALS) or 1]
    results = [trial.metrics[spec.objectives[0].metric] for trial in measured]
    if len(measured) < _FEWEST_TRIALS or len(set(results)) == 1 or not spec.parameters:
        return Importance(trials=len(measured))
    names = [parameter.name for parameter in spec.parameters]
    shares = variance_shares(
        [_coordinates([trial.values[name] for trial in measured]) for name in names],
        np.array(results),
    ).tolist()
    return Importance(dict(zip(names, shares, strict=True)) if any(shares) else {}, len(measured))


def _coordinates(values: Sequence[str]) -> NDArray[np.float64]:
    """Amounts by their order, which suits any scale; other values as a column for each."""
    sizes = [size for value in values if (size := magnitude(value)) is not None]
    if len(sizes) == len(values) and len(set(sizes)) == len(set(values)):
        distinct, places = np.unique(sizes, return_inverse=True)
        return places[:, None] / max(1, len(distinct) - 1)
    categories = [value for value, _ in Counter(values).most_common(_MOST_CATEGORIES)]
    return np.array([[value == category for category in categories] for value in values], float)
