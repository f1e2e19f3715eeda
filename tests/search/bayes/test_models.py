"""The numerical core, against independent calculations."""

import numpy as np
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution
from scipy.optimize import approx_fprime
from scipy.stats import multivariate_normal, norm

from trimtab_search.bayes._gp import Posterior
from trimtab_search.bayes._models import MARGIN, SCORE, Model
from trimtab_search.bayes._probit import as_observations
from trimtab_search.bayes._space import Space
from trimtab_search.bayes._surrogate import _log_improvement

SPACE = Space(
    {
        "a": FloatDistribution(0, 1),
        "b": CategoricalDistribution(["on", "off"]),
        "c": FloatDistribution(0, 1),
    }
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_the_likelihood_and_its_gradient(rng):
    model = Model(SCORE, SPACE, guides=2)
    inputs = model.inputs(rng.random((12, 4)) - 0.5, rng.normal(size=(12, 2)))
    kernel, residuals = model.kernel, rng.normal(size=12)
    value, slope = kernel._misfit(inputs, residuals, 0)

    covariance = kernel.between(inputs, inputs) + kernel.noise * np.eye(12)
    assert -value - 6 * np.log(2 * np.pi) == pytest.approx(
        multivariate_normal(cov=covariance).logpdf(residuals)
    )
    numerical = approx_fprime(
        np.zeros(len(slope)), lambda shift: kernel._shifted(shift)._misfit(inputs, residuals, 0)[0]
    )
    assert slope * kernel.log_spreads == pytest.approx(numerical, abs=1e-3)


def test_outcomes_give_the_posterior_that_rejection_sampling_does(rng):
    model = Model(MARGIN, SPACE)
    inputs = model.inputs(rng.random((5, 4)) - 0.5)
    kernel, outcomes = model.kernel, np.array([1, 1, 0, 1, 0], dtype=bool)
    covariance = kernel.between(inputs, inputs)
    latent = rng.multivariate_normal(inputs.prior_mean, covariance, 400_000)
    observed = latent + rng.normal(scale=kernel.noise**0.5, size=latent.shape)
    accepted = latent[((observed > 0) == outcomes).all(axis=1)]

    observations = as_observations(covariance, inputs.prior_mean, kernel.noise, outcomes)
    posterior = Posterior(kernel, inputs, *observations)
    mean, deviation = posterior.predict(inputs)
    assert mean == pytest.approx(accepted.mean(axis=0), abs=0.1)
    assert deviation == pytest.approx(accepted.std(axis=0), abs=0.15)


def test_expected_improvement_is_exact_and_keeps_its_order_in_the_tails():
    margins = np.linspace(-6, 15, 43)
    expected = norm.pdf(margins) + margins * norm.cdf(margins)
    assert np.exp(_log_improvement(margins)) == pytest.approx(expected)
    assert (np.diff(_log_improvement(np.linspace(-5000, 5000, 1001))) > 0).all()
