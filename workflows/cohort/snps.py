"""The SNPs that each training set chose, kept in the study's work folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from brainbraid.models.genetics.calls import Codes, Singles, one_hot
from brainbraid.workflows.fingerprint import fingerprint


@dataclass(frozen=True)
class SnpChoice:
    """How a study chooses SNPs. One pass over the genotypes serves all its training sets, ahead of them."""

    folder: Path
    """Named after the content of the genotypes."""
    n_snps: int
    ancestry: int

    def file(self, cohort: object, train: NDArray[np.intp], adjustment: object) -> Path:
        """Return where the :class:`ChosenSnps` of a training set are."""
        return self.folder / f"{fingerprint(self.n_snps, self.ancestry, cohort, train, adjustment)}.npz"


@dataclass(frozen=True)
class ChosenSnps:
    table: pd.DataFrame
    """Per SNP, best first: name, id, chromosome, position, first and second allele, statistic and effect."""
    codes: Codes
    """(SNPs, rows of the cohort): copies of the second allele, which is the later in the alphabet."""
    scores: Singles
    """Every variant's score statistic for the saved model's training set, and empty for the others."""

    def save(self, path: Path) -> None:
        columns = {
            name: own.to_numpy(None if pd.api.types.is_numeric_dtype(own) else object)
            for name, own in self.table.items()
        }
        plain = {name: own.astype(str) if own.dtype == object else own for name, own in columns.items()}
        with path.open("wb") as stream:
            np.savez(stream, codes=self.codes, scores=self.scores, **plain)

    @classmethod
    def load(cls, path: Path, *, scores: bool = False) -> Self:
        with np.load(path) as stored:
            table = pd.DataFrame({name: stored[name] for name in stored if name not in ("codes", "scores")})
            return cls(table, stored["codes"], stored["scores"] if scores else np.empty(0, np.float32))

    def frame(self, rows: NDArray[np.intp]) -> pd.DataFrame:
        return one_hot(self.codes[:, rows], self.table).set_axis(rows)
