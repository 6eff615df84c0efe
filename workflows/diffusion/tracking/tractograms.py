"""Streaming streamlines into an MRtrix ``.tck`` file.

nibabel writes them one at a time, which takes several times as long as tracing them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from brainbraid.workflows.images import Array

_HEADER = b"mrtrix tracks\ndatatype: Float32LE\ncount: %012d\nfile: . 69\nEND\n"
_POINT = np.dtype("V12")


@contextmanager
def tck_writer(path: Path) -> Iterator[Callable[[Array, Array], None]]:
    """Give a function that appends runs of points in world mm, with the number of points in each.

    The file gets its name only when it is complete.
    """
    partial = path.with_name(f".{path.name}.partial")
    written = 0

    def append(points: Array, counts: Array) -> None:
        nonlocal written
        rows = np.asarray(points[: counts.sum()], "<f4").view(_POINT).ravel()
        stream.write(np.insert(rows, np.cumsum(counts), np.full(3, np.nan, "<f4").view(_POINT)).tobytes())
        written += len(counts)

    try:
        with partial.open("wb") as stream:
            stream.write(_HEADER % 0)
            yield append
            stream.write(np.full(3, np.inf, "<f4").tobytes())
            stream.seek(0)
            stream.write(_HEADER % written)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
