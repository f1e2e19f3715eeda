"""Gaussian process regression: a Matérn kernel plus a linear model over given features."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import minimize

from trimtab_search.bayes._axes import Flags, Floats, Indices

_JITTER = 1e-6
_FIT_ITERATIONS = 12


class Inputs(NamedTuple):
    """What a model knows about some points before it has seen a result; one row for each."""

    coordinates: Floats
    features: Floats
    prior_mean: Floats

    def take(self, rows: slice | Indices | Flags) -> "Inputs":
        return Inputs(self.coordinates[rows], self.features[rows], self.prior_mean[rows])

    def followed_by(self, other: "Inputs") -> "Inputs":
        return Inputs(*(np.concatenate(pair) for pair in zip(self, other, strict=True)))


class Belief(NamedTuple):
    """A log-normal prior."""

    median: float
    log_spread: float


@dataclass(frozen=True)
class Kernel:
    """A covariance function and its hyperparameters.

    `logs` holds the logarithms of: a length scale for each axis, a variance for each group of
    features, the Matérn variance, and the noise variance. The two index arrays point into it.
    """

    scale_of_column: Indices
    variance_of_feature: Indices
    logs: Floats
    log_spreads: Floats

    @classmethod
    def believing(
        cls,
        axis_of_column: Indices,
        length_scales: list[Belief],
        feature_groups: list[tuple[int, Belief]],
        matern: Belief,
        noise: Belief,
    ) -> "Kernel":
        """The kernel at the medians of its priors. A feature group is its width and variance."""
        widths = [width for width, _ in feature_groups]
        groups = len(length_scales) + np.repeat(np.arange(len(widths)), widths)
        beliefs = np.array([*length_scales, *(b for _, b in feature_groups), matern, noise])
        return cls(axis_of_column, groups, np.log(beliefs[:, 0]), beliefs[:, 1])

    @property
    def feature_variances(self) -> Floats:
        return np.exp(self.logs[self.variance_of_feature])

    @property
    def noise(self) -> float:
        return math.exp(self.logs[-1]) + _JITTER

    def between(self, left: Inputs, right: Inputs) -> Floats:
        distances = _distances(self._scaled(left), self._scaled(right))
        covariance = _matern(distances, math.exp(self.logs[-2]))
        covariance += (left.features * self.feature_variances) @ right.features.T
        return covariance

    def variances(self, inputs: Inputs) -> Floats:
        return inputs.features**2 @ self.feature_variances + math.exp(self.logs[-2])

    def fitted(self, inputs: Inputs, targets: Floats, extra_noise: Floats | float = 0) -> "Kernel":
        """The most probable kernel given the data, taking this one as the prior."""
        if len(targets) < 3:
            return self
        residuals = targets - inputs.prior_mean

        def cost(deviations: Floats) -> tuple[float, Floats]:
            value, slope = self._shifted(deviations)._misfit(inputs, residuals, extra_noise)
            return value + float(deviations @ deviations) / 2, slope * self.log_spreads + deviations

        best = minimize(
            cost,
            np.zeros(len(self.logs)),
            jac=True,
            method="L-BFGS-B",
            bounds=[(-4.0, 4.0)] * len(self.logs),
            options={"maxiter": _FIT_ITERATIONS, "ftol": 1e-3},
        )
        return self._shifted(best.x)

    def _shifted(self, deviations: Floats) -> "Kernel":
        return replace(self, logs=self.logs + deviations * self.log_spreads)

    def _scaled(self, inputs: Inputs) -> Floats:
        return inputs.coordinates * (math.sqrt(5) * np.exp(-self.logs[self.scale_of_column]))

    def _misfit(
        self, inputs: Inputs, residuals: Floats, extra_noise: Floats | float
    ) -> tuple[float, Floats]:
        """The negative log marginal likelihood, and its gradient with respect to `logs`."""
        scaled, amplitude = self._scaled(inputs), math.exp(self.logs[-2])
        distances = _distances(scaled, scaled)
        matern = _matern(distances, amplitude)
        features = inputs.features * np.sqrt(self.feature_variances)
        whitener = whiten(matern + features @ features.T, self.noise + extra_noise)
        precision = whitener.T @ whitener
        weights = precision @ residuals
        sensitivity = (precision - np.outer(weights, weights)) / 2

        pull = sensitivity * (1 + distances) * np.exp(-distances) * (amplitude / 3)
        by_column = 2 * (pull.sum(axis=1) @ scaled**2 - (scaled * (pull @ scaled)).sum(axis=0))
        by_feature = (features * (sensitivity @ features)).sum(axis=0)
        slope = np.zeros(len(self.logs))
        np.add.at(slope, self.scale_of_column, by_column)
        np.add.at(slope, self.variance_of_feature, by_feature)
        slope[-2] = np.vdot(sensitivity, matern)
        slope[-1] = sensitivity.trace() * math.exp(self.logs[-1])
        return float(residuals @ weights / 2 - np.log(whitener.diagonal()).sum()), slope


class Posterior:
    def __init__(
        self, kernel: Kernel, inputs: Inputs, targets: Floats, extra_noise: Floats | float = 0
    ) -> None:
        self.kernel, self._inputs = kernel, inputs
        self._whitener = whiten(kernel.between(inputs, inputs), kernel.noise + extra_noise)
        self._weights = self._whitener.T @ (self._whitener @ (targets - inputs.prior_mean))

    def mean(self, inputs: Inputs) -> Floats:
        return inputs.prior_mean + self.kernel.between(inputs, self._inputs) @ self._weights

    def predict(self, inputs: Inputs) -> tuple[Floats, Floats]:
        """The mean and standard deviation, without the noise of a measurement."""
        cross = self.kernel.between(inputs, self._inputs)
        explained = cross @ self._whitener.T
        variances = self.kernel.variances(inputs) - np.einsum("ij,ij->i", explained, explained)
        return inputs.prior_mean + cross @ self._weights, np.sqrt(np.maximum(variances, _JITTER))

    def feature_coefficients(self) -> Floats:
        return self.kernel.feature_variances * (self._weights @ self._inputs.features)


def solve(covariance: Floats, noise: Floats | float, residuals: Floats) -> Floats:
    """The weight of each observation in a posterior mean."""
    whitener = whiten(covariance, noise)
    return whitener.T @ (whitener @ residuals)


def misfit(covariance: Floats, noise: float, residuals: Floats) -> float:
    """The negative log likelihood of the residuals, but for a constant."""
    whitener = whiten(covariance, noise)
    return float(np.sum((whitener @ residuals) ** 2) / 2 - np.log(whitener.diagonal()).sum())


def whiten(covariance: Floats, noise: Floats | float) -> Floats:
    """The inverse of the lower Cholesky factor of the covariance with noise on its diagonal."""
    if not len(covariance):
        return covariance
    noisy = covariance.copy()
    noisy.flat[:: len(noisy) + 1] += noise
    factor, status = lapack.dpotrf(noisy.T, lower=True, overwrite_a=True)
    if status and np.isfinite(covariance).all():
        # Rounding can cost a nearly singular matrix its definiteness.
        return whiten(covariance, noise * 10 + _JITTER)
    return np.asarray(lapack.dtrtri(factor, lower=True, overwrite_c=True)[0])


def _distances(left: Floats, right: Floats) -> Floats:
    squares = (-2 * left) @ right.T
    squares += np.einsum("ij,ij->i", left, left)[:, None]
    squares += np.einsum("ij,ij->i", right, right)
    np.sqrt(np.abs(squares, out=squares), out=squares)
    return squares


def _matern(distances: Floats, amplitude: float) -> Floats:
    """Matérn 5/2, of distances that are already multiplied by the square root of five."""
    values = distances * (amplitude / 3)
    values += amplitude
    values *= distances
    values += amplitude
    values *= np.exp(-distances)
    return values
