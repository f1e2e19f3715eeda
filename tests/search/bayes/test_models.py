"""The numerical core, against independent calculations."""

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.stats import multivariate_normal, norm

from trimtab_search.bayes._gp import Posterior
from trimtab_search.bayes._models import inputs_for, margin_kernel, score_kernel
from trimtab_search.bayes._probit import as_observations
from trimtab_search.bayes._surrogate import _log_improvement

AXIS_OF_COLUMN = np.array([0, 1, 1, 2])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_the_likelihood_and_its_gradient(rng):
    inputs = inputs_for(rng.random((12, 4)) - 0.5, rng.normal(size=(12, 2)))
    kernel, residuals = score_kernel(AXIS_OF_COLUMN, 2), rng.normal(size=12)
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
    inputs = inputs_for(rng.random((5, 4)) - 0.5, np.empty((5, 0)))
    kernel, outcomes = margin_kernel(AXIS_OF_COLUMN, 0), np.array([1, 1, 0, 1, 0], dtype=bool)
    latent = rng.multivariate_normal(np.zeros(5), kernel.between(inputs, inputs), 400_000)
    observed = latent + rng.normal(scale=kernel.noise**0.5, size=latent.shape)
    accepted = latent[((observed > 0) == outcomes).all(axis=1)]

    posterior = Posterior(kernel, inputs, *as_observations(kernel, inputs, outcomes))
    mean, deviation = posterior.predict(inputs)
    assert mean == pytest.approx(accepted.mean(axis=0), abs=0.1)
    assert deviation == pytest.approx(accepted.std(axis=0), abs=0.1)


def test_expected_improvement_is_exact_and_keeps_its_order_in_the_tails():
    margins = np.linspace(-6, 15, 43)
    expected = norm.pdf(margins) + margins * norm.cdf(margins)
    assert np.exp(_log_improvement(margins)) == pytest.approx(expected)
    assert (np.diff(_log_improvement(np.linspace(-5000, 5000, 1001))) > 0).all()
