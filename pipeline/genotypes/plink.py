"""One PLINK 1 or PLINK 2 file set, read through pgenlib."""

import os
import re
from functools import cache
from pathlib import Path
from threading import Lock

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pgenlib import PgenReader, PvarReader

from brainbraid.models.blocks import Ints
from brainbraid.models.genetics.calls import Codes
from brainbraid.pipeline.errors import DataError, NoInputError

_BIM, _PVAR = (".bim", ".bim.zst"), (".pvar", ".pvar.zst")
_COMPANIONS = {".bed": (_BIM + _PVAR, (".fam", ".psam")), ".pgen": (_PVAR + _BIM, (".psam", ".fam"))}
BED_MAGIC = b"\x6c\x1b\x01"
_BED_CODES = np.array([0b11, 0b10, 0b00, 0b01], np.uint8)
_AUTOSOME = re.compile(rb"(?:\xef\xbb\xbf)?(?:chr|NC_0000)?(\d+)(?:\.\d+)?", re.IGNORECASE)  # after any BOM
_AUTOSOMES = 22
_PROBES, _FEWEST_PROBES = 2000, 100


def bed_rows(copies: NDArray[np.integer]) -> bytes:
    """Pack (variants, samples) copies of the alternative allele, with 3 for a missing call."""
    codes = np.pad(_BED_CODES.take(copies), [(0, 0), (0, -copies.shape[1] % 4)])
    return (codes[:, ::4] | codes[:, 1::4] << 2 | codes[:, 2::4] << 4 | codes[:, 3::4] << 6).tobytes()


def companions(path: Path) -> tuple[Path, Path]:
    """Return the files that list the variants and the samples of a bed or pgen file."""
    found = []
    for endings in _COMPANIONS[path.suffix]:
        options = [path.with_suffix(ending) for ending in endings]
        if not (present := [option for option in options if option.is_file()]):
            raise NoInputError(f"{path} cannot be read without {options[0].name} beside it.")
        found.append(present[0])
    return found[0], found[1]


def read_samples(path: Path) -> pd.DataFrame:
    """Return the ``fid`` and ``iid`` of each line of a fam or psam file."""
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    lines, header = [line.split() for line in text.splitlines() if line.strip()], ["FID"]
    while lines and (lines[0][0].startswith("#") or lines[0][0].upper() == "FID"):
        header = lines.pop(0)  # the last of them names the columns
    column = 0 if header[0].upper() == "#IID" else 1
    if not lines or any(len(line) <= column for line in lines):
        raise DataError(f"{path} must have a line for each sample, starting with its family id and its own.")
    return pd.DataFrame(
        [(line[0] if column else "0", line[column]) for line in lines], columns=["fid", "iid"]
    )


class FileSet:
    """The variants with two alleles on the autosomes. ``origin`` is the file that the user named."""

    def __init__(self, path: Path, origin: Path) -> None:
        self.origin = origin
        variants, samples = companions(path)
        self.samples = read_samples(samples)
        try:
            self._variants = PvarReader(os.fsencode(variants))
        except RuntimeError as error:
            raise DataError(f"{variants} is damaged or no list of variants: {_reason(error)}") from None
        listed = self._variants.get_variant_ct()
        if path.suffix == ".bed":
            _check_bed(path, variants, samples, listed, len(self.samples))
        layout = {"variant_ct": listed} if path.suffix == ".bed" else {"pvar": self._variants}
        try:
            self._reader = PgenReader(os.fsencode(path), len(self.samples), **layout)
        except RuntimeError as error:
            raise DataError(
                f"{path} is damaged, or does not belong with the {len(self.samples):,} samples of "
                f"{samples.name} and the {listed:,} variants of {variants.name}: {_reason(error)}"
            ) from None
        self._lock = Lock()
        self._width = len(self.samples)

        every = range(listed)
        chromosomes = np.fromiter(
            map(_autosome, map(self._variants.get_variant_chrom, every)), np.int8, listed
        )
        positions = np.fromiter(map(self._variants.get_variant_pos, every), np.int32, listed)
        # To PLINK a negative position means "ignore", and 0 "unknown". A saved model finds SNPs by position.
        faults = {"not on an autosome": chromosomes == 0, "with no position": positions <= 0}
        if self._variants.get_max_allele_ct() > 2:
            faults["with more than two alleles"] = np.diff(self._variants.get_allele_idx_offsets()) > 2
        usable, self.skipped = np.ones(listed, bool), {}
        for why, faulty in faults.items():
            self.skipped[why] = int((usable & faulty).sum())
            usable &= ~faulty
        self._usable = np.flatnonzero(usable).astype(np.uint32)
        self.chromosomes, self.positions = chromosomes[usable], positions[usable]

    def __len__(self) -> int:
        return len(self._usable)

    def restrict(self, samples: Ints) -> None:
        """Read only these samples, which are in rising order."""
        self._reader.change_sample_subset(samples.astype(np.uint32))
        self._width = len(samples)

    def read(self, variants: Ints) -> Codes:
        codes = np.empty((len(variants), self._width), np.int8)
        try:
            with self._lock:
                self._reader.read_list(self._usable[variants], codes)
        except RuntimeError as error:
            raise DataError(f"{self.origin} is truncated or damaged ({error}). Copy it again.") from None
        return codes

    def ids(self, variants: Ints) -> list[str]:
        raw = map(self._variants.get_variant_id, self._usable[variants].tolist())
        return [name.decode(errors="replace") for name in raw]

    def alleles(self, variants: Ints, which: int) -> list[str]:
        """The first (reference) or second (alternative) allele."""
        code = self._variants.get_allele_code
        return [code(own, which).decode(errors="replace").upper() for own in self._usable[variants].tolist()]


@cache
def _autosome(name: bytes) -> int:
    match = _AUTOSOME.fullmatch(name)
    return int(match[1]) if match and int(match[1]) <= _AUTOSOMES else 0


def _reason(error: RuntimeError) -> str:
    text = error.args[0] if error.args else ""
    return " ".join((text.decode(errors="replace") if isinstance(text, bytes) else str(text)).split())


def _check_bed(bed: Path, bim: Path, fam: Path, n_variants: int, n_samples: int) -> None:
    """A bed file holds no counts, so its size and padding must show that the three belong together."""
    with bed.open("rb") as stream:
        if (start := stream.read(3)) != BED_MAGIC and len(start) == 3:
            raise DataError(
                f"{bed} is not a PLINK bed file with one row per variant. Write it with `plink2 --make-bed`."
            )
    width, size = -(-n_samples // 4), max(0, bed.stat().st_size - 3)
    mismatch = f"{fam} has the wrong length: it lists {n_samples:,} samples, but {bed.name} holds {{}}. "
    mismatch += "Use the fam file that was written with it, and remove people with `plink2 --remove`."
    if size != width * n_variants:
        if size and size % n_variants == 0:
            held = 4 * size // n_variants
            sizes = f"{held - 3:,} to {held:,}" + " (unless it is truncated)" * (held < n_samples)
            raise DataError(mismatch.format(sizes))
        rows = f", or {bim.name} is not its own: it holds {size // width:,} variants" * (size % width == 0)
        raise DataError(
            f"{bed} is {'truncated' if size < width * n_variants else 'too long'}{rows}. "
            f"{n_samples:,} samples and {n_variants:,} variants take {3 + width * n_variants:,} bytes, and "
            f"it has {bed.stat().st_size:,}. Copy the three files again."
        )
    # Four samples share a byte, so the size hides up to three lines. Padding is the same in every row.
    packed = np.memmap(bed, np.uint8, "r", 3, (n_variants, width))
    last = np.array(packed[:: max(1, n_variants // _PROBES), -1])
    slots = (last[:, None] >> np.arange(0, 8, 2, dtype=np.uint8)) & 3
    used = n_samples - 4 * (width - 1)
    if (slots[:, used:] != slots[0, used:]).any():
        raise DataError(mismatch.format("more"))
    if used > 1 and len(last) >= _FEWEST_PROBES and not slots[:, used - 1].any():
        raise DataError(mismatch.format("fewer"))
