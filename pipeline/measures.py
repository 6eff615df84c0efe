"""Turning people's tables of measures into the rows of a feature table.

The cells are checked and copied as text. Parsing and printing the 285 million numbers of 5,000 people's
nine networks would take most of the group level's time, and could only lose digits.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path

from brainbraid.pipeline.errors import DataError
from brainbraid.pipeline.features import EDGE

_IN_NUMBERS = b"0123456789.+-eE\t"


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
        content = path.read_bytes()
        header, *lines = content.replace(b"\r", b"").split(b"\n")
        if lines.pop():
            raise ValueError("its last line is cut short")
        regions = [line[: line.index(b"\t")] for line in lines]
        if _is_matrix(path):
            if header.split(b"\t")[1:] != regions:
                raise ValueError("its rows are not its columns")
            cells = [line.split(b"\t", skip)[skip] for skip, line in enumerate(lines[:-1], 2)]
        else:
            cells = [line.split(b"\t", 2)[1] for line in lines]
        row = b"\t".join(cells)
        count = len(lines) * (len(lines) - 1) // 2 if _is_matrix(path) else len(lines)
        if row.count(b"\t") != count - 1:
            raise ValueError(f"it does not hold {count} values")
        if row.translate(None, _IN_NUMBERS).replace(b"n/a", b""):
            raise ValueError("it holds text among its numbers")
    except (FileNotFoundError, ValueError, IndexError) as error:
        raise DataError(
            f"{path} cannot be read ({error}). Delete it and run the participant level."
        ) from None
    return regions, row
