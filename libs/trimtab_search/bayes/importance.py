"""How much of a result's variation each parameter accounts for."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from trimtab_search.bayes._axes import Floats
from trimtab_search.bayes._gp import Belief, Inputs, Kernel, Posterior
from trimtab_search.space import magnitude
from trimtab_search.threads import single_threaded

_DRAWS = 1024
_MOST_CATEGORIES = 32


def variance_shares(values: Sequence[Sequence[str]], results: Sequence[float]) -> list[float]:
    """Sobol's total indices of a Gaussian process fitted to the results, scaled to add up to 1.

    `values` has a row for each parameter, with its value for each result. The results must differ.
    A search tries most where it does best; drawing each parameter on its own from its distinct
    values keeps that from weighing on the answer.
    """
    parameters = [_coordinates(row) for row in values]
    axes = np.repeat(np.arange(len(parameters)), [each.shape[1] for each in parameters])
    kernel = Kernel.believing(
        axes,
        length_scales=[Belief(1.0, 1.0)] * len(parameters),
        feature_groups=[(each.shape[1], Belief(0.3, 1.5)) for each in parameters],
        matern=Belief(0.5, 1.5),
        noise=Belief(0.02, 1.5),
    )
    scaled = np.array(results) / np.abs(results).max()
    targets = (scaled - scaled.mean()) / scaled.std()
    rng = np.random.default_rng(0)
    base, other = (
        np.hstack([rng.choice(np.unique(each, axis=0), _DRAWS) for each in parameters])
        for _ in range(2)
    )
    with single_threaded():
        tried = _inputs(np.hstack(parameters))
        model = Posterior(kernel.fitted(tried, targets), tried, targets)
        usual = model.mean(_inputs(base))
        effects = np.array(
            [
                np.mean((model.mean(_inputs(np.where(axes == axis, other, base))) - usual) ** 2)
                for axis in range(len(parameters))
            ]
        )
    return [float(share) for share in effects / (effects.sum() or 1)]


def _coordinates(values: Sequence[str]) -> Floats:
    """Amounts by their order, which suits any scale; other values as a column for each."""
    sizes = [size for value in values if (size := magnitude(value)) is not None]
    if len(sizes) == len(values) and len(set(sizes)) == len(set(values)):
        distinct, places = np.unique(sizes, return_inverse=True)
        return places[:, None] / max(1, len(distinct) - 1)
    categories = [value for value, _ in Counter(values).most_common(_MOST_CATEGORIES)]
    return np.array([[value == category for category in categories] for value in values], float)


def _inputs(coordinates: Floats) -> Inputs:
    return Inputs(coordinates, 2 * coordinates - 1, np.zeros(len(coordinates)))
