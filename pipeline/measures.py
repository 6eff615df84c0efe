"""Turning people's tables of measures into the rows of a feature table.

The cells are checked and copied as text. Parsing and printing the 285 million numbers of 5,000 people's
nine networks would take most of the group level's time, and could only lose digits.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np

from brainbraid.pipeline.errors import DataError
from brainbraid.pipeline.features import EDGE

_IN_NUMBERS = b"0123456789.+-eE\t"
_NEWLINE = ord("\n")


def gather_measures(
    paths: Sequence[Path], only: Sequence[str] | None = None
) -> tuple[list[str], Iterator[bytes]]:
    """Return the names of the features, and each file's cells joined by tabs, read as they are asked for."""
    regions, _ = _read(paths[0])
    names = [region.decode() for region in regions]
    if _is_matrix(paths[0]):
        names = [EDGE.join(pair) for pair in combinations(names, 2)]
    places = [names.index(name) for name in only or ()]

    def rows() -> Iterator[bytes]:
        for path in paths:
            own, row = _read(path)
            if own != regions:
                raise DataError(f"{path} has other regions than {paths[0]}. Process them alike.")
            yield b"\t".join(map(row.split(b"\t").__getitem__, places)) if places else row

    return list(only or names), rows()


def _is_matrix(path: Path) -> bool:
    return path.name.endswith("_relmat.tsv")


def _read(path: Path) -> tuple[list[bytes], bytes]:
    """Return the regions and the values of a table's second column, or of a matrix's upper triangle."""
    try:
        content = path.read_bytes().replace(b"\r", b"")
        if not content.endswith(b"\n"):
            raise ValueError("its last line is cut short")
        regions, cells = (_upper_triangle if _is_matrix(path) else _second_column)(content)
        row = b"\t".join(cells)
        if row.translate(None, _IN_NUMBERS).replace(b"n/a", b""):
            raise ValueError("it holds text among its numbers")
    except FileNotFoundError:
        raise DataError(f"{path} is gone. The participant level makes it again.") from None
    except (ValueError, IndexError) as error:
        raise DataError(
            f"{path} cannot be read ({error}). Delete it and run the participant level."
        ) from None
    return regions, row


def _second_column(content: bytes) -> tuple[list[bytes], list[bytes]]:
    lines = [line.split(b"\t", 2) for line in content.splitlines()[1:]]
    return [line[0] for line in lines], [line[1] for line in lines]


def _upper_triangle(content: bytes) -> tuple[list[bytes], list[bytes]]:
    """Cut each line after its diagonal, without making an object of each cell."""
    regions = content[: content.index(b"\n")].split(b"\t")[1:]
    side, codes = len(regions) + 1, np.frombuffer(content, np.uint8)
    ends = np.flatnonzero(codes <= _NEWLINE)  # of each cell: a tab is the code before a line's end
    if len(ends) != side**2 or (codes[ends[side - 1 :: side]] != _NEWLINE).any():
        raise ValueError(f"it is no matrix of {len(regions)} regions")
    names, diagonal, lines = (ends[part].tolist() for part in np.s_[::side, :: side + 1, side - 1 :: side])
    if [content[start + 1 : end] for start, end in zip(lines, names[1:], strict=False)] != regions:
        raise ValueError("its rows are not its columns")
    return regions, [content[start + 1 : end] for start, end in zip(diagonal[1:-1], lines[1:], strict=False)]
