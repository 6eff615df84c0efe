"""Removing the effects of age, sex, site and the like from features."""

import warnings
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.utils import check_consistent_length, column_or_1d

from brainbraid.models.blocks import CONFOUND, Bools, Floats, Ints, split_column
from brainbraid.models.combat import shrink_site_effects
from brainbraid.models.genetics import SNP
from brainbraid.models.transformer import FrameTransformer, read_columns

UNADJUSTED = SNP  # genotype codes are counts of alleles, whatever the person's age or site
_PREFIX = f"{CONFOUND}:"
_CELLS = 2**18  # worked on at a time, in float64
_RIDGE = 1e-10  # picks the smallest solution where confounds are collinear, and changes nothing else


class ConfoundRegression(FrameTransformer):
    """Subtract from each feature the part that a linear model of the confounds explains.

    For each feature x, least squares fits x = a + C b on the training rows, and the output is
    x - (C - mean C) b: the value expected of that person at the average covariates. This is Eq. 4.5 of
    Wang 2020, with an intercept and any number of cohorts.

    A numeric confound is a column ``confound:<name>``. A categorical one is a 0/1 column
    ``confound:<name>=<level>`` for every level. A missing covariate, and a level that the modality's
    training rows did not have, get the training average. Each feature is fitted on the rows that have it,
    and missing cells stay missing. Modality ``snp`` is left as it is. A feature that the confounds explain
    entirely becomes a constant, since what rounding leaves of it would still carry them. The output has no
    confound columns.

    Parameters
    ----------
    only : dict, optional
        For a confound's name, the only feature columns that it is removed from (head size from volumes).
    controls : label, optional
        Estimate the effects on the rows whose y is this, so that the disease is not mistaken for them.
    combat : str, optional
        The categorical confound to harmonise by parametric ComBat: each level's location and scale, shrunk
        across the features of a modality. Unlike the usual ComBat, the other covariates are removed rather
        than restored, and the label is never a covariate, so that a new person needs no diagnosis.

    Attributes
    ----------
    confounds_ : list of str
        The confound columns.
    coef_ : ndarray of shape (features, confounds)
        Effects per unit of each, for the output columns.
    """

    def __init__(
        self, only: dict[str, list[str]] | None = None, controls: Any = None, combat: str | None = None
    ) -> None:
        self.only = only
        self.controls = controls
        self.combat = combat

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """Estimate the effects. `y` is needed only with `controls`, and `groups` is ignored."""
        frame = self._learn_columns(X)
        features = self._features()
        self.confounds_ = sorted(frame.columns[frame.columns.str.startswith(_PREFIX)].tolist())
        self._check_names()
        reference = self._reference_rows(frame, y)
        covariates = read_columns(frame, self.confounds_).T.astype(np.float64)
        applies = self._applies(features)

        self.coef_ = np.zeros(applies.shape)
        self.mean_ = np.zeros(len(features))
        self.explained_ = np.zeros(len(features), bool)
        self.site_shift_ = np.zeros((len(features), self._sites().sum()))
        self.site_gain_ = np.ones(self.site_shift_.shape)
        self.centres_: dict[str, Floats] = {}
        for modality, where in _modalities(features):
            values = read_columns(frame, features[where])
            rows = ~np.isnan(values).all(axis=0)
            if modality == UNADJUSTED or not rows.any() or not self.confounds_:
                continue
            fitted = reference[rows]
            if fitted.sum() < 2 and not fitted.all():
                warnings.warn(
                    f"Modality {modality!r} has {fitted.sum()} training rows of {self.controls!r}, too few "
                    "to estimate confound effects on; all of its rows are used instead.",
                    stacklevel=2,
                )
                fitted[:] = True
            self.centres_[modality] = self._centre(covariates[rows][fitted])
            design = self._design(covariates[rows], self.centres_[modality])
            values = values if rows.all() else values.compress(rows, axis=1)
            self._fit_modality(values, design, fitted, applies[where], where)
            if self.combat is not None:
                members = self._site_members(covariates[rows][fitted], self.centres_[modality])
                harmonised = applies[where][:, self._sites()].any(axis=1)
                self._fit_sites(values[harmonised][:, fitted], design[fitted], members, where[harmonised])
        return self

    def transform(self, X: Any) -> pd.DataFrame:
        """The adjusted features. A modality that X lacks comes out as NaN."""
        features = self._features()
        frame = self._match(X, features)
        covariates = self._read_covariates(frame)
        values = read_columns(frame, features)
        for modality, where in _modalities(features):
            if modality not in self.centres_:
                continue
            design = self._design(covariates, self.centres_[modality])
            members = self._site_members(covariates, self.centres_[modality])
            for chunk in _chunks(where, len(frame)):
                adjusted = values[chunk] - self.coef_[chunk] @ design.T
                mean, explained = self.mean_[chunk, None], self.explained_[chunk]
                if self.combat is not None:
                    gain = 1 + (self.site_gain_[chunk] - 1) @ members.T
                    adjusted += (gain - 1) * (adjusted - mean) - gain * (self.site_shift_[chunk] @ members.T)
                adjusted[explained] = 0 * adjusted[explained] + mean[explained]  # NaN stays NaN
                values[chunk] = adjusted
        return pd.DataFrame(values.T, index=frame.index, columns=features, copy=False)

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        return np.asarray(self._features(), dtype=object)

    def _features(self) -> pd.Index:
        columns = self._columns()
        return columns[~columns.str.startswith(_PREFIX)]

    def _names(self) -> NDArray[np.str_]:
        """The confound that each confound column belongs to."""
        return np.array([column.removeprefix(_PREFIX).partition("=")[0] for column in self.confounds_], str)

    def _levels(self) -> Bools:
        return np.array(["=" in column for column in self.confounds_], bool)

    def _factors(self) -> Iterator[Bools]:
        """The columns of each categorical confound."""
        names, levels = self._names(), self._levels()
        return (levels & (names == name) for name in np.unique(names[levels]))

    def _sites(self) -> Bools:
        return self._levels() & np.isin(self._names(), [] if self.combat is None else [self.combat])

    def _check_names(self) -> None:
        names = sorted(set(self._names().tolist()))
        if unknown := sorted(set(self.only or ()) - set(names)):
            raise ValueError(f"`only` names {unknown}, but the confounds in X are {names}.")
        if self.combat is not None and not self._sites().any():
            raise ValueError(
                f"ComBat needs a categorical confound, as columns '{_PREFIX}{self.combat}=<level>', "
                f"but the confound columns in X are {self.confounds_}."
            )

    def _reference_rows(self, frame: pd.DataFrame, y: Any) -> Bools:
        if self.controls is None:
            return np.ones(len(frame), bool)
        if y is None:
            raise ValueError(f"Fitting on the controls ({self.controls!r}) requires y, but y is None.")
        labels = pd.Series(column_or_1d(y))
        check_consistent_length(frame, labels)
        rows: Bools = labels.isin([self.controls]).to_numpy()
        if not rows.any():
            raise ValueError(f"controls is {self.controls!r}, but y holds only {labels.unique().tolist()}.")
        return rows

    def _applies(self, features: pd.Index) -> Bools:
        applies = np.ones((len(features), len(self.confounds_)), bool)
        for name, columns in (self.only or {}).items():
            applies[:, self._names() == name] = features.isin(columns)[:, None]
        return applies

    def _read_covariates(self, frame: pd.DataFrame) -> Floats:
        given = {name.partition("=")[0] for name in frame.columns[frame.columns.str.startswith(_PREFIX)]}
        if absent := sorted({_PREFIX + name for name in self._names().tolist()} - given):
            raise ValueError(
                f"X lacks the confounds {absent}. Add them; NaN stands for the training average."
            )
        covariates = read_columns(frame, self.confounds_).T.astype(np.float64)
        covariates[:, self._levels() & (frame.columns.get_indexer(self.confounds_) < 0)] = 0
        return covariates

    def _centre(self, covariates: Floats) -> Floats:
        """The mean of each confound column where it is known. It is exact for a constant."""
        covariates = covariates.copy()
        for factor in self._factors():
            covariates[np.ix_(~(covariates[:, factor].sum(axis=1) > 0), factor)] = np.nan
        top = np.nan_to_num(np.fmax.reduce(covariates))
        centre: Floats = top + np.nansum(covariates - top, axis=0) / np.isfinite(covariates).sum(0).clip(1)
        return centre

    def _design(self, covariates: Floats, centre: Floats) -> Floats:
        """Centred covariates, with zeros for what is missing or was never seen."""
        design = np.nan_to_num(covariates - centre)
        for factor in self._factors():
            known = covariates[:, factor & (centre > 0)].sum(axis=1) > 0
            design[np.ix_(~known, factor)] = 0
        return design

    def _site_members(self, covariates: Floats, centre: Floats) -> Floats:
        sites = self._sites()
        return np.where((covariates[:, sites] > 0) & (centre[sites] > 0), 1.0, 0.0)

    def _fit_modality(
        self, values: NDArray[Any], design: Floats, fitted: Bools, applies: Bools, where: Ints
    ) -> None:
        scale = np.sqrt((design[fitted] ** 2).mean(axis=0))
        scale[scale == 0] = 1
        kinds = pd.DataFrame(applies).groupby(list(range(applies.shape[1]))).indices
        for alike in kinds.values():
            used = applies[alike[0]]
            if not used.any():
                continue
            basis = np.column_stack([np.ones(len(design)), (design / scale)[:, used]])
            for chunk in _chunks(alike, max(len(design), basis.shape[1] ** 2)):
                block = values[chunk].astype(np.float64)
                size = np.fmax.reduce(np.abs(block), axis=1)
                offset = np.nan_to_num(np.fmax.reduce(block.compress(fitted, axis=1), axis=1))
                block -= offset[:, None]  # a constant becomes exactly 0, and so do its effects
                coef = _least_squares(block.compress(fitted, axis=1), basis[fitted])
                before = _span(block)
                block -= coef @ basis.T
                noise = 1e-6 * before + 4 * np.finfo(values.dtype).eps * size
                self.explained_[where[chunk]] = (before > 0) & (_span(block) <= noise)
                self.mean_[where[chunk]] = offset + coef[:, 0]
                self.coef_[np.ix_(where[chunk], used)] = coef[:, 1:] / scale[used]

    def _fit_sites(self, values: NDArray[Any], design: Floats, members: Floats, where: Ints) -> None:
        """ComBat, as a correction to the least-squares site effects that `coef_` already holds."""
        count, total, squares = np.zeros((3, len(where), members.shape[1]))
        for chunk in _chunks(np.arange(len(where)), len(design)):
            residual = values[chunk] - self.mean_[where[chunk], None] - self.coef_[where[chunk]] @ design.T
            count[chunk] = np.isfinite(residual) @ members
            residual = np.nan_to_num(residual)
            total[chunk], squares[chunk] = residual @ members, residual**2 @ members
        pooled = np.sqrt(squares.sum(axis=1) / count.sum(axis=1).clip(1))
        varies = (pooled > 1e-7 * np.abs(self.mean_[where])) & ~self.explained_[where]
        where, count, total, squares, pooled = (a[varies] for a in (where, count, total, squares, pooled))
        for site in np.flatnonzero(members.any(axis=0)):
            effect = self.coef_[where][:, self._sites()] @ design[members[:, site].argmax(), self._sites()]
            mean = total[:, site] / count[:, site].clip(1)
            location, variance = shrink_site_effects(
                (effect + mean) / pooled,
                (squares[:, site] - total[:, site] * mean) / pooled**2,
                count[:, site],
            )
            self.site_shift_[where, site] = location * pooled - effect
            self.site_gain_[where, site] = variance**-0.5


def _modalities(features: pd.Index) -> list[tuple[str, Ints]]:
    """Each modality, with the positions of its columns."""
    codes, names = pd.factorize(np.array([split_column(name)[0] for name in features.tolist()], object))
    return [(name, np.flatnonzero(codes == code)) for code, name in enumerate(names)]


def _chunks(positions: Ints, cells_each: int) -> Iterator[Ints]:
    step = max(1, _CELLS // max(cells_each, 1))
    return (positions[start : start + step] for start in range(0, len(positions), step))


def _span(block: Floats) -> Floats:
    span: Floats = np.fmax.reduce(block, axis=1) - np.fmin.reduce(block, axis=1)
    return span


def _least_squares(values: Floats, basis: Floats) -> Floats:
    """(features, terms) coefficients, each feature on its own observed rows. Term 0 is the intercept."""
    terms = basis.shape[1]
    ridge = np.diag([1e-6, *[1.0] * (terms - 1)]) * _RIDGE * len(basis)
    missing = np.isnan(values)
    gaps = missing.any(axis=1)
    moments = (np.where(missing, 0, values) if gaps.any() else values) @ basis
    coef = np.asarray(np.linalg.solve(basis.T @ basis + ridge, moments.T).T, np.float64)
    if gaps.any():
        products = (basis[:, :, None] * basis[:, None, :]).reshape(len(basis), -1)
        grams = (~missing[gaps] @ products).reshape(-1, terms, terms) + ridge
        coef[gaps] = np.linalg.solve(grams, moments[gaps, :, None])[..., 0]
    return coef
