"""VCF and BCF, which are slow to parse and cannot be read by variant, are copied once to PLINK files."""

import logging
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from brainbraid.models.genetics.calls import Codes
from brainbraid.pipeline.atomic import remove_drafts, replacing
from brainbraid.pipeline.errors import DataError
from brainbraid.pipeline.genotypes.plink import BED_MAGIC, bed_rows
from brainbraid.pipeline.locks import locked
from brainbraid.workflows.fingerprint import code_version, fingerprint

log = logging.getLogger(__name__)

ENDINGS = (".vcf.gz", ".vcf.bgz", ".vcf", ".bcf")
_AT_ONCE = 256
_CONTIGS = [f"{start}{name}" for start in ("", "chr") for name in (*range(1, 27), "X", "Y", "XY", "M", "MT")]
_NO_CALL = 3
_BGZF_START = b"\x1f\x8b\x08\x04"
_BGZF_END = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")


def open_vcf(path: Path) -> Any:
    from cyvcf2 import VCF

    _require_end(path)
    try:
        reader = VCF(str(path), gts012=True, strict_gt=True)
    except Exception as error:  # cyvcf2 has no class of its own
        raise DataError(f"{path} is not a VCF file, or its header is damaged: {error}") from None
    if not reader.samples:
        raise DataError(f"{path} lists variants but no samples.")
    # Declaring contigs is optional, but cyvcf2 crashes on a damaged line that brings up an undeclared one.
    for name in _CONTIGS:
        reader.add_to_header(f"##contig=<ID={name}>")
    return reader


def sample_names(reader: Any) -> list[str]:
    return ["_".join(name.split()) for name in reader.samples]


def convert(path: Path, scratch: Path) -> Path:
    """Return the bed file of a VCF. It has a folder of its own in ``scratch``, where later runs find it."""
    folder = scratch / fingerprint(path, code_version(__name__))
    target = folder / "genotypes.bed"
    with locked(scratch / ".lock", "a copy of the genotypes"):
        remove_drafts(scratch, ".*")
        if not folder.exists():
            _copy(path, target)
    return target


def _copy(path: Path, target: Path) -> None:
    log.info("Reading %s", path)
    reader = open_vcf(path)
    with replacing(target.parent) as draft:
        draft.mkdir()
        bed = draft / target.name
        names = "".join(name + "\n" for name in sample_names(reader))
        bed.with_suffix(".psam").write_text("#IID\n" + names, encoding="utf-8")
        with bed.with_suffix(".pvar").open("w", encoding="utf-8") as variants, bed.open("wb") as calls:
            variants.write("#CHROM\tPOS\tID\tREF\tALT\n")
            calls.write(BED_MAGIC)
            records = _records(reader, path)
            for batch in batched(records, _AT_ONCE, strict=False):
                variants.writelines(line for line, _ in batch)
                calls.write(bed_rows(np.stack([copies for _, copies in batch])))


def _records(reader: Any, path: Path) -> Iterator[tuple[str, Codes]]:
    """Yield each variant's line of the pvar file, and its calls. Those of several alleles are never read."""
    place = None
    while True:
        try:
            record = next(reader)
        except StopIteration:
            break
        except Exception:
            where = f"after {place[0]}:{place[1]}" if place else "in its first variant"
            raise DataError(f"{path} is truncated or damaged {where}. Copy it again.") from None
        place = record.CHROM, record.POS
        if "GT" not in record.FORMAT:
            raise DataError(
                f"{path} has no genotypes (GT) at {place[0]}:{place[1]}. If it holds dosages, call them with "
                "`plink2 --vcf FILE dosage=DS --hard-call-threshold 0.49 --make-pgen`; if not, it is "
                "truncated."
            )
        fields = (*place, record.ID or ".", record.REF, ",".join(record.ALT) or ".")
        copies = record.gt_types.astype(np.int8)
        if record.ploidy > 2:  # Those types go by a call's first two alleles. -2 pads a shorter call.
            copies[record.genotype.array()[:, 2] != -2] = _NO_CALL
        yield "\t".join(map(str, fields)) + "\n", copies
    if place is None:
        raise DataError(f"{path} holds no variant.")


def _require_end(path: Path) -> None:
    """A file that was cut between two compressed blocks reads without error, but lacks the closing one."""
    with path.open("rb") as stream:
        start = stream.read(14)
        stream.seek(max(0, path.stat().st_size - len(_BGZF_END)))
        if start.startswith(_BGZF_START) and start.endswith(b"BC") and stream.read() != _BGZF_END:
            raise DataError(f"{path} is truncated: its closing block is missing. Copy it again.")
