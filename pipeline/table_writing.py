"""Writing clean tables, in which a user's text stays text."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from brainbraid.pipeline.atomic import replacing

# What a spreadsheet would run as a formula. It is written behind an apostrophe, and read without.
_FORMULA = re.compile(r"[=@]|[+-](?![\d.]*(e[+-]?\d+)?$)")


def write_table(path: Path, frame: pd.DataFrame) -> None:
    """Write a BIDS-style TSV atomically, without the index."""
    frame = frame.rename(columns=guard)
    for name in frame.select_dtypes(exclude="number"):
        frame[name] = frame[name].astype(object).map(guard)
    with replacing(path) as draft:
        frame.to_csv(draft, sep="\t", index=False, na_rep="n/a", float_format="%.8g", lineterminator="\n")


def write_rows(path: Path, keys: pd.DataFrame, names: Sequence[str], rows: Iterable[bytes]) -> None:
    """Write a wide table a row at a time: its key columns, then cells that are joined by tabs already."""
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream, delimiter="\t", lineterminator="\n").writerow([*keys, *map(guard, names)])
        stream.flush()
        for key, row in zip(keys.fillna("n/a").to_numpy(), rows, strict=True):
            stream.buffer.write(b"%b\t%b\n" % ("\t".join(key).encode(), row))


def guard(cell: object) -> object:
    """Keep a spreadsheet from running a text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unguard(cell: str) -> str:
    """Undo `guard` on reading."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell
