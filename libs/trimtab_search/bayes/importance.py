"""How much of a result's variation each parameter accounts for."""

from collections.abc import Sequence

import numpy as np

from trimtab_search.bayes._axes import Floats
from trimtab_search.bayes._gp import Belief, Inputs, Kernel, Posterior
from trimtab_search.threads import single_threaded

_DRAWS = 1024


def variance_shares(parameters: Sequence[Floats], results: Floats) -> Floats:
    """Sobol's total indices of a Gaussian process fitted to the results, scaled to add up to 1.

    A parameter has a row of coordinates from 0 to 1 for each result, and the results differ.
    A search tries most where it does best; drawing each parameter on its own from its distinct
    values keeps that from weighing on the answer.
    """
    axes = np.repeat(np.arange(len(parameters)), [each.shape[1] for each in parameters])
    kernel = Kernel.believing(
        axes,
        length_scales=[Belief(1.0, 1.0)] * len(parameters),
        feature_groups=[(each.shape[1], Belief(0.3, 1.5)) for each in parameters],
        matern=Belief(0.5, 1.5),
        noise=Belief(0.02, 1.5),
    )
    results = results / np.abs(results).max()
    targets = (results - results.mean()) / results.std()
    rng = np.random.default_rng(0)
    base, other = (
        np.hstack([rng.choice(np.unique(each, axis=0), _DRAWS) for each in parameters])
        for _ in range(2)
    )
    with single_threaded():
        tried = _inputs(np.hstack(list(parameters)))
        model = Posterior(kernel.fitted(tried, targets), tried, targets)
        usual = model.mean(_inputs(base))
        effects = np.array(
            [
                np.mean((model.mean(_inputs(np.where(axes == axis, other, base))) - usual) ** 2)
                for axis in range(len(parameters))
            ]
        )
    return np.asarray(effects / (effects.sum() or 1))


def _inputs(coordinates: Floats) -> Inputs:
    return Inputs(coordinates, 2 * coordinates - 1, np.zeros(len(coordinates)))
