"""Writing a workflow's small tables."""

import csv
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def write_table(path: Path, header: tuple[str, str], rows: Iterable[tuple[Any, Any]], form: str = "") -> Path:
    """Write two columns as BIDS asks, the second in the format ``form`` and with ``n/a`` for NaN."""
    with path.open("w", newline="") as stream:
        writer = csv.writer(stream, delimiter="\t", lineterminator="\n")
        writer.writerow(header)
        for key, value in rows:
            writer.writerow(
                [key, format(value, form) if isinstance(value, str) or math.isfinite(value) else "n/a"]
            )
    return path
