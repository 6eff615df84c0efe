"""Reading tables as people save them, and writing clean ones."""

import csv
import gzip
import io
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from brainbraid.pipeline.atomic import replacing
from brainbraid.pipeline.errors import DataError, NoInputError

SUFFIXES = (".tsv", ".csv", ".tsv.gz", ".csv.gz", ".xlsx")
MISSING = ("", "n/a", "N/A", "NA", "na", "NaN", "nan", "NAN", "NULL", "null", "#N/A", "<NA>", ".")
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_DECIMAL_COMMA = r"^[+-]?\d*,\d+([eE][+-]?\d+)?$"
_THOUSANDS_COMMA = r"^[+-]?[1-9]\d{0,2},\d{3}$"
# What a spreadsheet would run as a formula. It is written behind an apostrophe, and read without.
_FORMULA = re.compile(r"[=@]|[+-](?![\d.]*(e[+-]?\d+)?$)")
_HEAD_LINES = 30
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

    def text(self, names: Sequence[str]) -> pd.DataFrame:
        """Return columns as text, indexed by line."""
        height = len(self.lines)
        columns = {name: self.cells.slice(self.names.index(name) * height, height) for name in names}
        return pd.DataFrame(
            {
                name: [cell and _unguard(cell) for cell in cells.to_pylist()]
                for name, cells in columns.items()
            },
            index=self.lines,
            dtype=object,
        )

    def numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        """Return columns as a rows x columns array, or name the first cell that is no number."""
        height = len(self.lines)
        place = {name: index for index, name in enumerate(self.names)}
        cells = pa.chunked_array([self.cells.slice(place[name] * height, height) for name in names])
        try:
            values = cells.cast(pa.float64()).to_numpy()
            wrong = np.isinf(values)
        except pa.ArrowInvalid:
            wrong = ~pc.match_substring_regex(cells, _NUMBER).fill_null(True).to_numpy()
        if wrong.any():
            first = int(wrong.argmax())
            raise not_a_number(self.path, names[first // height], self.lines[first % height], cells[first])
        return np.asarray(values).reshape(len(names), height).T


def not_a_number(path: object, column: str, row: object, found: object) -> DataError:
    return DataError(
        f"{path}, column {column!r}, row {row}: expected a number, found {str(found)!r}. Write n/a or a "
        "plain number (no units or thousands marks, one kind of decimal mark per file), or remove the column."
    )


def read_table(path: Path, *, may_be_empty: bool = False) -> pd.DataFrame:
    """Read a TSV, CSV, gzipped or xlsx table as text, with None where a cell is missing."""
    table = open_table(path, may_be_empty=may_be_empty)
    return table.text(table.names).reset_index(drop=True)


def open_table(path: Path, *, may_be_empty: bool = False) -> Table:
    """Find the header of a table and read the cells under it, less empty rows and unnamed columns."""
    try:
        table = _parse(path, _content(path))
    except FileNotFoundError:
        raise NoInputError(f"{path} does not exist.") from None
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or as xlsx.") from None
    except (EOFError, gzip.BadGzipFile, zlib.error, zipfile.BadZipFile, csv.Error) as error:
        raise DataError(f"{path} is damaged: {error}.") from None
    if not len(table.lines) and not may_be_empty:
        raise DataError(f"{path} has a header but no rows.")
    return table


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


def table_name(path: Path) -> str | None:
    """Return a table's file name without its ending, or None for any other file."""
    if path.name.startswith((".", "~$")):
        return None
    return next((path.name[: -len(end)] for end in SUFFIXES if path.name.lower().endswith(end)), None)


def _unguard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


def _content(path: Path) -> str:
    spreadsheet = path.suffix.lower() == ".xlsx"
    most = MOST_XLSX_BYTES if spreadsheet else MOST_BYTES
    too_large = DataError(
        f"{path} is over the limit of {most // 10**6:,} MB. Split it into several modalities."
    )
    if path.stat().st_size > most:
        raise too_large
    if spreadsheet:
        sheet = pd.read_excel(path, header=None, dtype=object, keep_default_na=False)
        return str(sheet.to_csv(sep="\t", header=False, index=False))
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as stream:
        content = "".join(islice(iter(lambda: stream.read(10**6), ""), most // 10**6))
        if stream.read(1):
            raise too_large
    return content


def _find_header(path: Path, content: str) -> tuple[str, int, list[str]]:
    """Return the separator, the number of lines up to and with the header, and the header."""
    head = list(islice((line.group() for line in re.finditer(r".*\n?", content)), _HEAD_LINES))
    for separator in ("\t", ";", ",", "|", None):
        rows = [next(csv.reader([line], delimiter=separator), []) if separator else [line] for line in head]
        widths = Counter(len(row) for row in rows if "".join(row).strip())
        if not widths:
            break
        width = max(widths, key=lambda count: (widths[count], count))
        if width == 1 and separator:
            continue
        headers = {
            number: names
            for number, row in enumerate(rows, 1)
            for names in [[_unguard(name.strip().strip('"')) for name in row]]
            if 2 * sum(map(bool, names)) > max(width, len(names)) and not names[0].startswith("# ")
        }
        # A shorter line is a title that holds the separator, if a full line of names follows it.
        full = next((number for number, names in headers.items() if len(names) >= width), None)
        titled = full is not None and not any(re.match(_NUMBER, name) for name in headers[full])
        number = full if titled else min(headers, default=None)
        if number is None or re.match(r"sub-\w*\d", headers[number][0]):
            break
        return separator or "\t", number, headers[number]
    raise DataError(f"{path} has no header row.")


def _parse(path: Path, content: str) -> Table:
    separator, skipped, names = _find_header(path, content)
    if len(names) > MOST_COLUMNS:
        raise DataError(
            f"{path} has {len(names):,} columns; the limit is {MOST_COLUMNS:,}. Average voxels within "
            "regions, and give genotypes with --genotypes."
        )
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise DataError(f"{path} has more than one column named {repeated[0]!r}. Rename or remove one.")
    cells = _cells(path, content.replace("\N{MINUS SIGN}", "-"), separator, skipped, len(names))
    cells = pc.utf8_trim_whitespace(cells)
    cells = pc.if_else(pc.is_in(cells, pa.array(MISSING, cells.type)), None, cells)
    filled = cells.is_valid().to_numpy(zero_copy_only=False).reshape(len(names), -1)
    if not names[0] and filled[0].any() and not any(map(PARTICIPANT_COLUMN.fullmatch, names)):
        names[0] = "participant_id"  # row names, as R and pandas write them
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

    columns = [str(index) for index in range(width)]
    data = (content + "\n").encode()
    table = pyarrow.csv.read_csv(
        io.BytesIO(data),
        pyarrow.csv.ReadOptions(
            column_names=columns, skip_rows=skipped, block_size=min(len(data), 2**28), use_threads=False
        ),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=on_ragged,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(columns, pa.large_string())),
    )
    if ragged:
        raise DataError(
            f"{path}, row {ragged[0].number}: {ragged[0].actual_columns} cells under a header of {width} "
            f"({ragged[0].text[:40]!r}). Complete or remove the row."
        )
    chunks = [chunk for column in table.columns for chunk in column.chunks]
    return pa.chunked_array(chunks, pa.large_string()).combine_chunks()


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
