"""A cohort on disk, which every fold and worker maps into memory instead of holding a copy."""

import json
import pickle
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from brainbraid.workflows.cohort.snps import ChosenSnps

Rows = NDArray[Any]  # whole numbers, of any width


@dataclass(frozen=True)
class Cohort:
    """The files of a frame of features and confounds, and each row's class and person as codes."""

    values: Path
    columns: Path
    y: Rows
    groups: Rows
    snps: Path | None = None
    """The SNPs of one training set, which then join the features."""

    @classmethod
    def write(cls, folder: Path, X: pd.DataFrame, y: Rows, groups: Rows) -> Cohort:
        cohort = cls(folder / "values.npy", folder / "columns.json", y, groups)
        folder.mkdir(parents=True, exist_ok=True)
        # Feature by feature, which is how pandas and the transformers hold them.
        values, names = np.ascontiguousarray(X.to_numpy(np.float32).T), json.dumps(X.columns.tolist())
        # Equal files are left alone: other jobs may be reading.
        with suppress(OSError, ValueError, EOFError):
            stored = np.load(cohort.values, mmap_mode="r").view(np.uint32)
            if cohort.columns.read_text() == names and np.array_equal(stored, values.view(np.uint32)):
                return cohort
        np.save(cohort.values, values)
        cohort.columns.write_text(names, encoding="utf-8")
        return cohort

    def mapped(self) -> pd.DataFrame:
        """Return all rows, without SNPs. They are read from disk as they are needed."""
        values = np.asarray(np.load(self.values, mmap_mode="r"))
        return pd.DataFrame(values.T, columns=_columns(self.columns.read_bytes()), copy=False)

    def frame(self, rows: Rows) -> pd.DataFrame:
        whole = self.mapped()
        frame = pd.DataFrame(whole.to_numpy().T.take(rows, axis=1).T, rows, whole.columns, copy=False)
        return pd.concat([frame, ChosenSnps.load(self.snps).frame(rows)], axis=1) if self.snps else frame


@dataclass(frozen=True)
class Matrices:
    """What a training set and its held-out rows become. Row labels are positions in the cohort."""

    train: pd.DataFrame
    test: pd.DataFrame
    adjuster: Any
    """The fitted ``ConfoundRegression``, or None where no confound is removed."""
    selector: Any
    """The fitted ``StabilitySelection``."""
    snps: Path | None = None

    def unselected(self, cohort: Cohort) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return both frames with every feature. They are too large to store for each fold."""
        if self.selector.support_.all():
            return self.train, self.test
        cohort = replace(cohort, snps=self.snps)
        train, test = (
            adjust(cohort, self.adjuster, frame.index.to_numpy()) for frame in (self.train, self.test)
        )
        return train, test


def adjust(cohort: Cohort, adjuster: Any, rows: Rows) -> pd.DataFrame:
    """Return the features of some rows, less the effects of the confounds if there is an adjuster."""
    frame = cohort.frame(rows)
    if adjuster is None:
        return frame.loc[:, ~frame.columns.str.startswith("confound:")]
    return adjuster.transform(frame) if len(rows) else frame[adjuster.get_feature_names_out()]


def stash(path: Path, content: object) -> Path:
    """Keep an intermediate result in the study's own work folder. Saved models never pass through here."""
    with path.open("wb") as stream:
        pickle.dump(content, stream, pickle.HIGHEST_PROTOCOL)
    return path


def unstash(path: Path) -> Any:
    with path.open("rb") as stream:
        return pickle.load(stream)


@lru_cache(maxsize=1)
def _columns(text: bytes) -> pd.Index:
    return pd.Index(json.loads(text), dtype=str)
