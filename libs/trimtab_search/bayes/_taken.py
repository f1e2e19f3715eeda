"""The configurations that must not be suggested again."""

import numpy as np

from trimtab_search.bayes._axes import Floats
from trimtab_search.bayes._results import Results
from trimtab_search.bayes._space import keys_of


class Taken:
    def __init__(self, results: Results, pending: Floats) -> None:
        self._keys = {*keys_of(results.points), *keys_of(pending)}
        self.count = len(self._keys)
        # A trial that gave a result without asking for a parameter stands for all its values.
        missing = np.isnan(results.points)
        self._partial_keys = [
            (~unasked, {*keys_of(results.points[(missing == unasked).all(axis=1)][:, ~unasked])})
            for unasked in np.unique(missing[results.measured & missing.any(axis=1)], axis=0)
        ]

    def others(self, points: Floats) -> Floats:
        """Those of the points that are not taken, each once."""
        for asked, keys in self._partial_keys:
            points = points[
                [r for r, key in enumerate(keys_of(points[:, asked])) if key not in keys]
            ]
        rows = {key: row for row, key in enumerate(keys_of(points)) if key not in self._keys}
        return points[list(rows.values())]
