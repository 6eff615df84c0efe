"""Logistic regression of a class on covariates, and on them and one SNP, for many SNPs at once."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from brainbraid.models.blocks import Bools, Floats

# Keeps a site that has only patients from driving its coefficient to infinity. Beside the information of
# a few dozen people it moves no p-value in its fourth digit.
_RIDGE = 1e-4
_TOLERANCE = 1e-5
_LONGEST_STEP = 2.0
_ITERATIONS, _PATIENT_ITERATIONS = 12, 60
_SEPARATED = 8.0  # a standard error of the log odds ratio that only (near) separation produces


@dataclass(frozen=True)
class NullModel:
    """The fit without any SNP."""

    basis: Floats
    """(people, terms): the intercept, then the covariates' span as orthogonal columns of unit variance."""
    y: Floats
    coefficients: Floats

    @classmethod
    def fit(cls, covariates: Floats, y: Bools) -> "NullModel":
        """A missing covariate gets the mean, and constant or collinear ones do no harm."""
        known = np.isfinite(covariates)
        mean = np.where(known, covariates, 0).sum(axis=0) / known.sum(axis=0).clip(1)
        centred = np.where(known, covariates - mean, 0)
        spread = centred.std(axis=0)
        varies = spread > 1e-9 * np.abs(mean)
        axes, sizes, _ = np.linalg.svd(centred[:, varies] / spread[varies], full_matrices=False)
        basis = np.column_stack([np.ones(len(y)), axes[:, sizes > 1e-4] * np.sqrt(len(y))])
        coefficients = np.zeros(basis.shape[1])
        for _ in range(_PATIENT_ITERATIONS):
            p = expit(basis @ coefficients)
            information = basis.T * (p * (1 - p)) @ basis + _RIDGE * np.eye(len(coefficients))
            step = np.linalg.solve(information, (y - p) @ basis - _RIDGE * coefficients)
            coefficients += _shortened(step)
            if np.abs(step).max() < _TOLERANCE:
                break
        return cls(basis, y.astype(np.float64), coefficients)

    def score_weights(self) -> tuple[Floats, Floats, Floats]:
        """Return r, w and P such that a SNP's score statistic is (r.g)^2 / (w.g^2 - |P g|^2)."""
        p = expit(self.basis @ self.coefficients)
        w = p * (1 - p)
        axes = np.linalg.qr(self.basis * np.sqrt(w)[:, None])[0]
        return self.y - p, w, axes.T * np.sqrt(w)


def wald_tests(null: NullModel, g: Floats, called: Bools) -> tuple[Floats, Floats]:
    """Fit each row of `g` with the covariates, on the people who have a call. Return its effect and error.

    Where a SNP separates the classes the likelihood has no maximum, and Firth's penalised one (Biometrika,
    1993) is used instead, as `plink2 --glm` does.
    """
    effect, error, converged = _newton(null, g, called, firth=False)
    if (separated := ~converged | (error > _SEPARATED)).any():
        effect[separated], error[separated], _ = _newton(null, g[separated], called[separated], firth=True)
    return effect, error


def _newton(null: NullModel, g: Floats, called: Bools, firth: bool) -> tuple[Floats, Floats, Bools]:
    basis, terms = null.basis, null.basis.shape[1]
    products = (basis[:, :, None] * basis[:, None]).reshape(len(basis), -1)

    def invert(w: Floats, own: Floats) -> Floats:
        information, weighted = np.empty((len(w), terms + 1, terms + 1)), w * own
        information[:, :-1, :-1] = (w @ products).reshape(-1, terms, terms)
        information[:, -1, :-1] = information[:, :-1, -1] = weighted @ basis
        information[:, -1, -1] = np.einsum("sn,sn->s", weighted, own)
        return np.asarray(np.linalg.inv(information + _RIDGE * np.eye(terms + 1)), np.float64)

    coefficients = np.tile([*null.coefficients, 0.0], (len(g), 1))
    variance, active = np.empty(len(g)), np.arange(len(g))
    for _ in range(_PATIENT_ITERATIONS if firth else _ITERATIONS):
        own, current, counted = g[active], coefficients[active], called[active]
        half = np.tanh(0.5 * (current[:, :-1] @ basis.T + current[:, -1:] * own))  # 2p - 1
        w = 0.25 * (1 - half * half) * counted
        residual = (null.y - 0.5 - 0.5 * half) * counted
        inverse = invert(w, own)
        if firth:
            leverage = w * (
                inverse[:, :-1, :-1].reshape(len(own), -1) @ products.T
                + own * (2 * inverse[:, -1, :-1] @ basis.T + own * inverse[:, -1, -1:])
            )
            residual -= 0.5 * leverage * half
            inverse = invert(w * (1 + leverage), own)
        gradient = np.column_stack([residual @ basis, np.einsum("sn,sn->s", residual, own)])
        step = np.einsum("sij,sj->si", inverse, gradient - _RIDGE * current)
        coefficients[active] += _shortened(step)
        variance[active] = inverse[:, -1, -1]
        active = active[np.abs(step).max(axis=1) >= _TOLERANCE]
        if not len(active):
            break
    return coefficients[:, -1], np.sqrt(variance), ~np.isin(np.arange(len(g)), active)


def _shortened(step: Floats) -> Floats:
    shortened: Floats = step / np.maximum(1, np.abs(step).max(axis=-1, keepdims=True) / _LONGEST_STEP)
    return shortened
