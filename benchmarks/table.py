"""Running one part of a benchmark, and its rows as Markdown."""

import importlib
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import Bench, Growth, Versus

HEADINGS = {
    "peers": ("Job", "brainbraid", "Peer", "Its cost", "Times as fast", "Results"),
    "growth": ("Job", "Through", "Small", "Large", "Times the work", "Times the time"),
}


def cells(row: Versus | Growth) -> tuple[object, ...]:
    if isinstance(row, Growth):
        ratio = row.large.seconds / row.small.seconds
        return row.job, row.interface, row.small, row.large, f"{row.work:.3g}", f"{ratio:.1f}"
    if row.theirs is None:
        return row.job, row.ours, row.peer, "absent", "", ""
    return (
        row.job,
        row.ours,
        row.peer,
        row.theirs,
        f"{row.theirs.seconds / row.ours.seconds:.1f}",
        row.agreement,
    )


def line(*values: object) -> str:
    return f"| {' | '.join(map(str, values))} |"


def run_part(table: str, part: str, data: Path, quick: bool) -> list[str]:
    """A part is a module of ``peers/`` or ``growth/``, whose ``rows`` takes a ``Bench``."""
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        for row in importlib.import_module(f"benchmarks.{table}.{part}").rows(
            Bench(data, Path(scratch), quick)
        ):
            lines.append(line(*cells(row)))
            print(lines[-1], file=sys.stderr, flush=True)
    return lines
