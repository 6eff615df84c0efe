"""Reading tables as people save them."""

import csv
import gzip
import io
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from brainbraid.pipeline.errors import DataError, NoInputError
from brainbraid.pipeline.table_writing import unguard

SUFFIXES = (".tsv", ".csv", ".tsv.gz", ".csv.gz", ".xlsx")
MISSING = ("", "n/a", "N/A", "NA", "na", "NaN", "nan", "NAN", "NULL", "null", "#N/A", "<NA>", ".")
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_DECIMAL_COMMA = r"^[+-]?\d*,\d+([eE][+-]?\d+)?$"
_THOUSANDS_COMMA = r"^[+-]?[1-9]\d{0,2},\d{3}$"
_HEAD_LINES = 30
_BLOCK_BYTES = 2**26
PARTICIPANT_COLUMN = re.compile(
    r"(participant|subj(ect)?|sub|pt)?[ _-]?id|participant|subj(ect)?", re.IGNORECASE
)
MOST_BYTES, MOST_XLSX_BYTES, MOST_COLUMNS = 2 * 10**9, 200 * 10**6, 500_000


@dataclass(frozen=True)
class Table:
    """The cells of a table, as trimmed text or null."""

    path: Path
    names: list[str]
    lines: NDArray[np.intp]
    """Where each row stands in the file, counted from 1."""
    cells: pa.Array
    """Column after column in one array, so that 50,000 columns cost no more than 50,000 rows."""

    def text(self, name: str) -> list[str | None]:
        height = len(self.lines)
        cells = self.cells.slice(self.names.index(name) * height, height)
        return [cell and unguard(cell) for cell in cells.to_pylist()]

    def numbers(self, names: Sequence[str]) -> NDArray[np.float32]:
        """Return columns as a (columns, rows) array, or name the first cell that is no number."""
        height = len(self.lines)
        place = {name: index for index, name in enumerate(self.names)}
        columns = [self.cells.slice(place[name] * height, height) for name in names]
        cells = pa.chunked_array(columns, self.cells.type)
        try:
            values = cells.cast(pa.float32()).to_numpy()
            wrong = np.isinf(values)
        except pa.ArrowInvalid:
            wrong = ~pc.match_substring_regex(cells, _NUMBER).fill_null(True).to_numpy()
        if wrong.any():
            first = int(wrong.argmax())
            raise not_a_number(self.path, names[first // height], self.lines[first % height], cells[first])
        return np.asarray(values).reshape(len(names), height)


@dataclass(frozen=True)
class NumberTable:
    """A table of numbers, with a few columns of text that say whom each row is about."""

    keys: Table
    names: list[str]
    values: NDArray[np.float32]
    """(columns, rows), with NaN where a cell is missing."""


def not_a_number(path: object, column: str, row: object, found: object) -> DataError:
    return DataError(
        f"{path}, column {column!r}, row {row}: expected a number, found {str(found)!r}. Write n/a or a "
        "plain number (no units or thousands marks, one kind of decimal mark per file), or remove the column."
    )


def read_table(path: Path, *, may_be_empty: bool = False) -> pd.DataFrame:
    """Read a TSV, CSV, gzipped or xlsx table as text, with None where a cell is missing."""
    table = open_table(path, may_be_empty=may_be_empty)
    return pd.DataFrame({name: table.text(name) for name in table.names}, dtype=object)


def open_table(path: Path, *, may_be_empty: bool = False) -> Table:
    """Find the header of a table and read the cells under it, less empty rows and unnamed columns."""
    with _reading(path):
        table = _parse(path, _content(path))
    if not len(table.lines) and not may_be_empty:
        raise DataError(f"{path} has a header but no rows.")
    return table


def open_numbers(path: Path, keys: Callable[[Sequence[str]], Sequence[str]]) -> NumberTable:
    """Read a table of numbers. ``keys`` picks, from the names of its columns, those that hold text."""
    with _reading(path):
        if direct := _parse_numbers(path, keys):
            return direct
    table = open_table(path)
    text = keys(table.names)
    names = [name for name in table.names if name not in text]
    return NumberTable(table, names, table.numbers(names))


def table_name(path: Path) -> str | None:
    """Return a table's file name without its ending, or None for any other file."""
    if path.name.startswith((".", "~$")):
        return None
    return next((path.name[: -len(end)] for end in SUFFIXES if path.name.lower().endswith(end)), None)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise NoInputError(f"{path} does not exist.") from None
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or as xlsx.") from None
    except (EOFError, gzip.BadGzipFile, zlib.error, zipfile.BadZipFile) as error:
        raise DataError(f"{path} is damaged: {error}.") from None


def _open(path: Path, mode: str) -> IO[Any]:
    opener: Callable[..., IO[Any]] = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode, encoding="utf-8-sig" if mode == "rt" else None)


def _content(path: Path) -> str:
    spreadsheet = path.suffix.lower() == ".xlsx"
    most = MOST_XLSX_BYTES if spreadsheet else MOST_BYTES
    too_large = DataError(
        f"{path} is over the limit of {most // 10**6:,} MB. Only a TSV or CSV with nothing but ids, n/a and "
        "numbers with decimal points may be larger."
    )
    if path.stat().st_size > most:
        raise too_large
    if spreadsheet:
        sheet = pd.read_excel(path, header=None, dtype=object, keep_default_na=False)
        return str(sheet.to_csv(sep="\t", header=False, index=False))
    with _open(path, "rt") as stream:
        content = "".join(islice(iter(lambda: stream.read(10**6), ""), most // 10**6))
        if stream.read(1):
            raise too_large
    return content


def _find_header(path: Path, lines: Iterable[str]) -> tuple[str, int, list[str]]:
    """Return the separator, the number of lines up to and with the header, and the header."""
    head = list(islice(lines, _HEAD_LINES))
    for separator in ("\t", ";", ",", "|", None):
        rows = [_split(line, separator) for line in head]
        widths = Counter(len(row) for row in rows if "".join(row).strip())
        if not widths:
            break
        width = max(widths, key=lambda count: (widths[count], count))
        if width == 1 and separator:
            continue
        headers = {}
        for number, row in enumerate(rows, 1):
            names = [unguard(name.strip().strip('"')) for name in row]
            if 2 * sum(map(bool, names)) > max(width, len(names)) and not names[0].startswith("# "):
                headers[number] = names
                if len(names) >= width:
                    break
        if not headers:
            break
        # A shorter line is a title that holds the separator, if a full line of names follows it.
        last = headers[max(headers)]
        titled = len(last) >= width and not any(re.match(_NUMBER, name) for name in last)
        number = max(headers) if titled else min(headers)
        if re.match(r"sub-\w*\d", headers[number][0]):
            break
        return separator or "\t", number, _checked(path, headers[number])
    raise DataError(f"{path} has no header row.")


def _split(line: str, separator: str | None) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator), []) if separator else [line]
    except csv.Error:  # a cell of over 128 KB, which is a wide row with another separator
        return [line]


def _checked(path: Path, names: list[str]) -> list[str]:
    if len(names) > MOST_COLUMNS:
        raise DataError(
            f"{path} has {len(names):,} columns; the limit is {MOST_COLUMNS:,}. Average voxels within "
            "regions, and give genotypes with --genotypes."
        )
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise DataError(f"{path} has more than one column named {repeated[0]!r}. Rename or remove one.")
    return names


def _name_row_labels(names: list[str]) -> None:
    """Take an unnamed first column for the ids, as R and pandas write them, unless another holds those."""
    if not names[0] and not any(map(PARTICIPANT_COLUMN.fullmatch, names)):
        names[0] = "participant_id"


def _parse_numbers(path: Path, keys: Callable[[Sequence[str]], Sequence[str]]) -> NumberTable | None:
    """Parse a tidy file straight to numbers, which takes a tenth of the memory that its text would.

    Anything else gives None, and is left to `_parse` to mend or to explain.
    """
    if path.suffix.lower() == ".xlsx":
        return None
    with _open(path, "rt") as stream:
        separator, skipped, names = _find_header(path, stream)
    _name_row_labels(names)
    text = keys([name for name in names if name])
    types = {
        str(index): pa.large_string() if name in text else pa.float32()
        for index, name in enumerate(names)
        if name
    }
    try:
        with _open(path, "rb") as stream:
            table = _read_csv(stream, separator, skipped, len(names), types, _BLOCK_BYTES)
    except pa.ArrowInvalid:
        return None
    table = table.rename_columns([name for name in names if name])
    labels = _trimmed(pa.concat_arrays([table[name].combine_chunks() for name in text]))
    table = table.drop_columns(list(text))
    if not table.num_rows or not table.num_columns:
        return None
    values = np.hstack([np.asarray(batch.to_tensor(True, row_major=False)).T for batch in table.to_batches()])
    labelled = labels.is_valid().to_numpy(zero_copy_only=False).reshape(len(text), -1).any(axis=0)
    if not labelled.any() or np.isinf(values).any() or not np.isnan(values[:, ~labelled]).all():
        return None
    lines = np.flatnonzero(labelled) + skipped + 1
    keyed = Table(path, list(text), lines, labels.filter(np.tile(labelled, len(text))))
    return NumberTable(keyed, table.column_names, values if labelled.all() else values[:, labelled])


def _parse(path: Path, content: str) -> Table:
    separator, skipped, names = _find_header(path, (line[0] for line in re.finditer(r".*\n?", content)))
    cells = _cells(path, content.replace("\N{MINUS SIGN}", "-"), separator, skipped, len(names))
    filled = cells.is_valid().to_numpy(zero_copy_only=False).reshape(len(names), -1)
    if filled[0].any():
        _name_row_labels(names)
    keep = np.outer(np.array(names) != "", filled.any(axis=0))
    cells = _decimal_points(cells.filter(keep.ravel()), separator)
    lines = np.flatnonzero(filled.any(axis=0)) + skipped + 1
    return Table(path, [name for name in names if name], lines, cells)


def _cells(path: Path, content: str, separator: str, skipped: int, width: int) -> pa.Array:
    ragged = []

    def on_ragged(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.replace(separator, "").strip():
            ragged.append(row)
        return "skip"

    data, types = (content + "\n").encode(), dict.fromkeys(map(str, range(width)), pa.large_string())
    table = _read_csv(io.BytesIO(data), separator, skipped, width, types, min(len(data), 2**28), on_ragged)
    if ragged:
        raise DataError(
            f"{path}, row {ragged[0].number}: {ragged[0].actual_columns} cells under a header of {width} "
            f"({ragged[0].text[:40]!r}). Complete or remove the row."
        )
    chunks = [chunk for column in table.columns for chunk in column.chunks]
    return _trimmed(pa.chunked_array(chunks, pa.large_string()).combine_chunks())


def _read_csv(
    stream: IO[bytes],
    separator: str,
    skipped: int,
    width: int,
    types: dict[str, pa.DataType],
    block: int,
    on_ragged: Callable[[pyarrow.csv.InvalidRow], str] | None = None,
) -> pa.Table:
    """Read the columns that have a type. They are named by their positions."""
    columns = [str(index) for index in range(width)]
    return pyarrow.csv.read_csv(
        stream,
        pyarrow.csv.ReadOptions(column_names=columns, skip_rows=skipped, block_size=block, use_threads=False),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=on_ragged,
        ),
        pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=MISSING),
    )


def _trimmed(cells: pa.Array) -> pa.Array:
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(cells, pa.array(MISSING, cells.type)), None, cells)


def _decimal_points(cells: pa.Array, separator: str) -> pa.Array:
    """Turn decimal commas into points, where the file shows that its commas are no thousands marks."""
    if not pc.any(pc.match_substring(cells, ",")).as_py():
        return cells
    commas = pc.match_substring_regex(cells, _DECIMAL_COMMA)
    certain = pc.any(pc.and_not(commas, pc.match_substring_regex(cells, _THOUSANDS_COMMA))).as_py()
    points = pc.any(pc.match_substring_regex(cells, r"^[+-]?\d+\.\d+$")).as_py()
    if points or not (certain or separator == ";"):
        return cells
    return pc.if_else(commas, pc.replace_substring(cells, ",", "."), cells)
