"""What a configuration costs, and what it gives for that."""

import math
import random
import re
from collections.abc import Mapping, Sequence

from trimtab_core.errors import InvalidInputError
from trimtab_core.terms import PER_PRICE, PRICE, watched_metrics
from trimtab_experiments import ranking
from trimtab_optimizer.tuning.decisions import fronts
from trimtab_protos.trimtab.optimizer.v1 import Cost, ExperimentSpec, Trial
from trimtab_search.expressions import Expression
from trimtab_search.space import Space, Values, extremes

_CHECKED_VALUES = 200
_A_SECOND = re.compile(r"(\w+)_per_second|[qr]ps")
_HOUR_SECONDS = 3600


def price_of(spec: ExperimentSpec, values: Values) -> float:
    return _price(Expression(spec.price, Space(spec.parameters).dimensions, "price"), values)


def check_price(spec: ExperimentSpec, space: Space) -> None:
    """Tries the price on each parameter's extremes. Any other fault fails only its own trial."""
    if not spec.price:
        if name := next((m for m in watched_metrics(spec) if m.endswith(PER_PRICE)), None):
            raise InvalidInputError(f"price: {name} needs one; give a number, or an expression")
        return
    if not measured_metrics(spec):
        raise InvalidInputError("price: nothing would be measured; add a limit or an objective")
    if spec.early_stopping and spec.objectives[0].metric != measured_metrics(spec)[0]:
        raise InvalidInputError(
            "early_stopping: no trial prints its price, so it gives no intermediate values"
        )
    expression = Expression(spec.price, space.dimensions, "price")
    some = space.draw_new(random.Random(0), ()) or space.largest()
    varied = [
        {**some, name: value} for name, each in space.dimensions.items() for value in extremes(each)
    ]
    for values in (spec.baseline or some, *filter(space.allows, varied[:_CHECKED_VALUES])):
        _price(expression, values)


def measured_metrics(spec: ExperimentSpec) -> list[str]:
    """The metrics that a run must give, from which those that need the price are worked out."""
    watched = watched_metrics(spec)
    if not spec.price:
        return watched
    return list(dict.fromkeys(name.removesuffix(PER_PRICE) for name in watched if name != PRICE))


def priced_metrics(
    spec: ExperimentSpec, values: Values, metrics: Mapping[str, float]
) -> dict[str, float]:
    if not spec.price:
        return {}
    price = price_of(spec, values)
    names = [name.removesuffix(PER_PRICE) for name in watched_metrics(spec) if PER_PRICE in name]
    names.append(fronts.throughput_of(spec, Trial(metrics=dict(metrics))))
    return {PRICE: price} | {n + PER_PRICE: metrics[n] / price for n in names if n in metrics}


def cost_of(spec: ExperimentSpec, best: Trial, trials: Sequence[Trial]) -> Cost:
    metric, price = fronts.throughput_of(spec, best), best.metrics.get(PRICE, 0)
    message, ratio = f"it costs {price:.4g} an hour", metric + PER_PRICE
    if ratio not in best.metrics:
        return Cost(price=price, message=message)
    own = best.metrics[ratio]
    message += f", which is {own:.4g} {metric} for each unit of cost"
    if own > 0 and (rate := _A_SECOND.fullmatch(metric)):
        things = (rate[1] or "requests").replace("_", " ")
        message += f", or {1e6 / (own * _HOUR_SECONDS):.4g} for a million {things}"
    # At the same price, what seems to beat the winner is a lucky run or loses by another objective.
    rivals = [each for each in ranking.ranked(spec, trials) if each.metrics.get(PRICE) != price]
    if spec.objectives[0].metric == ratio:
        rivals = []
    leader = max([best, *rivals], key=lambda trial: trial.metrics.get(ratio, -math.inf))
    if leader is not best:
        message += (
            f"; trial {leader.number} gave {leader.metrics[ratio]:.4g} for each unit, and "
            f"--maximize {ratio} searches for that"
        )
    return Cost(metric, price, own, leader.number, leader.metrics[ratio], message)


def _price(expression: Expression, values: Values) -> float:
    price = expression.number(values)
    if price is None or not 1e-12 <= price <= 1e15:
        given = " ".join(f"{name}={value}" for name, value in values.items())[:200]
        found = "no number" if price is None else f"{price:g}"
        raise InvalidInputError(
            f"price: {expression.text[:100]!r} is {found} for {given}; it must be above 0"
        )
    return price
