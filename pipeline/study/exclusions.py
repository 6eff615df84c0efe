"""The user's verdicts from quality control: people, visits or modalities to leave out."""

from pathlib import Path

import numpy as np
import pandas as pd

from brainbraid.pipeline.errors import DataError, NoInputError
from brainbraid.pipeline.people import plain_name, prefixed
from brainbraid.pipeline.tables import read_table
from brainbraid.workflows.messages import some

_SCANS = {"": ("",), "t1w": ("t1_", "freesurfer"), "dwi": ("connectome_",), "pet": ("pet_",)}


def read_exclusions(path: Path, present: pd.DataFrame, modalities: list[str]) -> pd.DataFrame:
    """Return which cells of the rows x modalities frame ``present`` the file rules out.

    ``modalities`` are all that the folder has; an entry may also name a kind of scan, such as ``dwi``.
    """
    if not path.is_file():
        raise NoInputError(f"{path} does not exist.")
    table = read_table(path, may_be_empty=True).rename(columns=plain_name)
    if "participant_id" not in table:
        raise DataError(f"{path} needs a header with participant_id, and if wanted session_id and modality.")
    people, sessions = (present.index.get_level_values(level) for level in (0, 1))
    excluded = np.zeros(present.shape, bool)
    for entry in table.to_dict("records"):
        rows = people == prefixed("sub-", entry["participant_id"] or "")
        if session := entry.get("session_id") or entry.get("session"):
            rows &= sessions == prefixed("ses-", session)
        if not rows.any():
            raise DataError(
                f"{path} excludes {entry['participant_id']} {session or ''}, who is not in the cohort."
            )
        name = entry.get("modality") or entry.get("scan") or ""
        meant = [own for own in modalities if own == name or own.startswith(_SCANS.get(name.lower(), ()))]
        if not meant:
            raise DataError(
                f"{path} names the modality {name!r}, but there are only: {some(modalities, 30)}."
            )
        excluded[np.ix_(rows, present.columns.isin(meant))] = True
    return pd.DataFrame(excluded, present.index, present.columns)
