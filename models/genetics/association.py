"""Quality control and association for many training sets, in one pass over the genotypes.

The method is that of Wang 2020, section 4.2.2: per SNP, a logistic regression of the class on the count of
an allele and the covariates, on the training people only. Fitting millions of those for each set would take
hours. But a set's score test needs only its model without SNPs, and is then a few weighted sums of each SNP's
calls, as is its quality control. So one matrix product per chunk serves all sets. Only each set's leaders are
then fitted in full, and ranked by their Wald test.

With more than two classes, each is tested against those before it. These tests are independent, and their
sum has one degree of freedom fewer than there are classes.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from brainbraid.models.blocks import Bools, Floats, Ints
from brainbraid.models.genetics.ancestry import ancestry_components, read_markers
from brainbraid.models.genetics.calls import Calls, Codes, Singles, centre, chunks, passes
from brainbraid.models.genetics.logistic import NullModel, wald_tests

REFITTED = 3
"""How many times as many SNPs are fitted in full as are kept."""
_STRETCH = 2**14  # variants in one job of a thread
_SETS_AT_ONCE = 512  # bounds the memory; by then reading the file again costs nothing beside the products
_LEAST_VARIANCE = 1e-4  # under this share of its own, a SNP is a copy of the covariates
_FAILED = -1.0


@dataclass(frozen=True)
class Sample:
    """The people of one training set, each once."""

    people: Ints
    """Their columns of the calls."""
    y: Ints
    covariates: Floats
    """(people, any number); NaN stands for the mean."""
    ancestry: int = 0
    """How many components of ancestry join the covariates."""
    keep_scores: bool = False


@dataclass(frozen=True)
class Leaders:
    """The SNPs that a training set chose, the strongest first."""

    variants: Ints
    statistics: Floats
    """Wald's chi-square."""
    effects: Floats
    """The log odds ratio of the last class, per copy of the second allele."""
    scores: Singles | None
    """If asked for, every variant's score statistic; NaN where it failed quality control."""


def associate(
    calls: Calls, samples: Sequence[Sample], *, n_classes: int = 2, n_snps: int = 200, threads: int = 1
) -> Iterator[Leaders]:
    """Yield each sample's leaders. They depend neither on other people's calls nor on the thread count."""
    markers = read_markers(calls) if any(sample.ancestry for sample in samples) else None
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(samples), _SETS_AT_ONCE):
            batch = samples[start : start + _SETS_AT_ONCE]
            contrasts = list(pool.map(partial(_contrasts, markers=markers, n_classes=n_classes), batch))
            screen = _Screen(calls, batch, contrasts)
            candidates, scores = screen.run(pool, REFITTED * n_snps)
            yield from pool.map(partial(_refit, calls, n_snps), contrasts, candidates, scores)


@dataclass(frozen=True)
class _Contrast:
    people: Ints
    null: NullModel


def _contrasts(sample: Sample, markers: Codes | None, n_classes: int) -> list[_Contrast]:
    covariates = sample.covariates
    if markers is not None and sample.ancestry and len(sample.people):
        components = ancestry_components(markers.take(sample.people, axis=1), sample.ancestry)
        covariates = np.hstack([covariates, components])
    return [
        _Contrast(sample.people[rows], NullModel.fit(covariates[rows], sample.y[rows] == code))
        for code in range(1, n_classes)
        if (sample.y == code).any() and (sample.y < code).any()
        for rows in [sample.y <= code]
    ]


class _Screen:
    """The score tests of some samples. A missing call counts as the sample's own mean."""

    def __init__(self, calls: Calls, samples: Sequence[Sample], contrasts: list[list[_Contrast]]) -> None:
        self.calls, self.samples = calls, samples
        n_people = calls.shape[1]

        def spread(values: Floats, people: Ints) -> Singles:
            rows = np.zeros((len(values), n_people), np.float32)
            rows[:, people] = values
            return rows

        members = [spread(np.ones((1, len(own.people))), own.people) for own in samples]
        residuals, weights, projections = [], [], []
        for contrast in (contrast for own in contrasts for contrast in own):
            r, w, projection = contrast.null.score_weights()
            residuals.append(spread(r[None], contrast.people))
            weights.append(spread(w[None], contrast.people))
            projections.append(spread(projection, contrast.people))
        self.sizes = np.array([[len(own.people)] for own in samples], np.float32)
        self.owner = np.repeat(np.arange(len(samples)), [len(own) for own in contrasts])
        self.tested, self.first_test = np.unique(self.owner, return_index=True)
        widths = [len(own) for own in projections]
        self.first_projection = np.cumsum([0, *widths])[:-1]
        self.row_owner = np.concatenate([self.owner, np.repeat(self.owner, widths)])
        self.weights = np.vstack([*members, *residuals, *projections, *weights])

    def run(self, pool: ThreadPoolExecutor, count: int) -> tuple[list[Ints], list[Singles | None]]:
        """Return each sample's `count` best variants, and all its scores if it asks for them."""
        n_variants, n_samples = self.calls.shape[0], len(self.samples)
        kept = [number for number, sample in enumerate(self.samples) if sample.keep_scores]
        scores = np.full((len(kept), n_variants), np.nan, np.float32)

        def stretch(start: int) -> tuple[Singles, Ints]:
            stop = min(start + _STRETCH, n_variants)
            found = np.hstack([self._test(self.calls[v]) for v in chunks(start, stop, self.calls.shape[1])])
            scores[:, start:stop] = np.where(found[kept] == _FAILED, np.nan, found[kept])
            return _best(found, np.broadcast_to(np.arange(start, stop), found.shape), count)

        best, where = np.empty((n_samples, 0), np.float32), np.empty((n_samples, 0), np.intp)
        for found, variants in pool.map(stretch, range(0, n_variants if len(self.owner) else 0, _STRETCH)):
            best, where = _best(np.hstack([best, found]), np.hstack([where, variants]), count)
        return (
            [np.sort(variants[found != _FAILED]) for found, variants in zip(best, where, strict=True)],
            [scores[kept.index(number)] if number in kept else None for number in range(n_samples)],
        )

    def _test(self, codes: Codes) -> Singles:
        """(samples, variants) statistics."""
        n_samples, n_tests = len(self.samples), len(self.owner)
        g, missing = centre(codes)
        sums = self.weights[:-n_tests] @ g.T
        squares = self.weights[-n_tests:] @ np.abs(g, out=g).T
        total, sums, called = sums[:n_samples], sums[n_samples:], self.sizes
        if missing.any():
            np.copyto(g, missing)
            gaps = self.weights @ g.T
            called = called - gaps[:n_samples]
            mean = total / np.maximum(called, 1)
            sums += mean[self.row_owner] * gaps[n_samples:-n_tests]
            squares += mean[self.owner] ** 2 * gaps[-n_tests:]
        sums *= sums
        variance = squares - np.add.reduceat(sums[n_tests:], self.first_projection)
        informative: Bools = variance > _LEAST_VARIANCE * squares
        each = np.divide(sums[:n_tests], variance, out=np.zeros_like(variance), where=informative)
        found = np.full(total.shape, _FAILED, np.float32)
        found[self.tested] = each if n_tests == len(self.tested) else np.add.reduceat(each, self.first_test)
        found[~passes(total, called, self.sizes)] = _FAILED
        return found


def _best(values: Singles, variants: Ints, count: int) -> tuple[Singles, Ints]:
    if values.shape[1] <= count:
        return values, variants
    top = np.argpartition(values, -count, axis=1)[:, -count:]
    return np.take_along_axis(values, top, axis=1), np.take_along_axis(variants, top, axis=1)


def _refit(
    calls: Calls, n_snps: int, contrasts: list[_Contrast], variants: Ints, scores: Singles | None
) -> Leaders:
    statistics, effects = np.zeros((2, len(variants)))
    if len(variants):
        codes = calls[variants]
        for contrast in contrasts:
            g, missing = centre(codes.take(contrast.people, axis=1))
            effects, errors = wald_tests(contrast.null, g.astype(np.float64), ~missing)
            statistics += (effects / errors) ** 2
    order = np.argsort(-statistics.round(8), kind="stable")[:n_snps]  # SNPs in full linkage go by position
    return Leaders(variants[order], statistics[order], effects[order], scores)
