"""Genotype calls, their quality control and their one-hot coding.

Calls are int8 (variants, people): the copies of a variant's second allele, and negative where missing.
"""

from typing import Any, Protocol

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from brainbraid.models.blocks import Bools, Floats, Ints
from brainbraid.models.genetics import SNP

LEAST_FREQUENCY = 0.05
MOST_MISSING_PEOPLE = 0.05
MOST_MISSING_SNPS = 0.1
MISSING = -9

Codes = NDArray[np.int8]
Singles = NDArray[np.float32]

_CELLS = 2**20  # read at a time: as float32 they still fit a core's cache
_SLACK = 0.01  # of one allele or person, so that rounding does not decide at a threshold


class Calls(Protocol):
    """Whatever hands out some variants at a time, to several threads: an array, or an open file."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, variants: Ints, /) -> Codes: ...


def chunks(start: int, stop: int, n_people: int) -> list[Ints]:
    size = max(64, _CELLS // n_people)
    return [np.arange(first, min(first + size, stop)) for first in range(start, stop, size)]


def missing_shares(calls: Calls) -> Floats:
    """Each person's share of missing calls. It depends on nobody else, so it needs no training set."""
    n_variants, n_people = calls.shape
    counts = np.zeros(n_people)
    for variants in chunks(0, n_variants, n_people):
        missing = (calls[variants] < 0).view(np.uint8)
        counts += missing.sum(axis=0, dtype=np.uint16 if len(variants) < 2**16 else np.uint32)
    return counts / n_variants


def centre(codes: Codes) -> tuple[Singles, Bools]:
    """Return the calls as -1, 0 and 1, with 0 where missing, and where that is.

    Swapping a variant's alleles then only changes signs, so not even rounding depends on their order.
    """
    missing = codes < 0
    return ((codes - np.int8(1)) * ~missing).astype(np.float32), missing


def passes(total: NDArray[Any], called: NDArray[Any], n_people: NDArray[Any] | int) -> Bools:
    """Which variants are common and complete enough, from the sum and count of their centred calls."""
    common = called - np.abs(total) + _SLACK >= 2 * LEAST_FREQUENCY * called
    passed: Bools = common & (n_people - called <= MOST_MISSING_PEOPLE * n_people + _SLACK)
    return passed


def one_hot(codes: Codes, snps: pd.DataFrame) -> pd.DataFrame:
    """Return a row per person and three columns per SNP, such as ``snp:rs429358=C/T``; NaN where missing.

    ``snps`` has a row per variant with its ``name`` and its ``first`` and ``second`` allele.
    """
    columns = [
        f"{SNP}:{name}={one}/{other}"
        for name, first, second in zip(snps["name"], snps["first"], snps["second"], strict=True)
        for one, other in ((first, first), (first, second), (second, second))
    ]
    values = np.where(codes[:, None] < 0, np.float32("nan"), codes[:, None] == np.arange(3)[:, None])
    return pd.DataFrame(values.reshape(len(columns), codes.shape[1]).T, columns=columns, copy=False)


def swap(codes: Codes, which: Bools) -> Codes:
    """Count the other allele of some variants."""
    return np.where(which[:, None] & (codes >= 0), np.int8(2) - codes, codes)


def frequencies(codes: Codes) -> Floats:
    """The frequency of each variant's second allele; NaN where nobody has a call."""
    called = (codes >= 0).sum(axis=1)
    shares: Floats = codes.clip(0).sum(axis=1) / np.where(called, 2 * called, np.nan)
    return shares
