"""Simulated genotypes: independent SNPs, and one risk variant."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from brainbraid.pipeline.genotypes.plink import BED_MAGIC, bed_rows

RISK_VARIANT = "sim_risk"
RISK_ALLELE = "C"
RISK_CHROMOSOME = 19
_MEGABASES = np.array(
    [248, 242, 198, 190, 181, 170, 159, 145, 138, 133, 135, 133, 114, 107, 101, 90, 83, 80, 58, 64, 46, 50]
)
_ALLELES = ("A\tG", "G\tA", "C\tT", "T\tC", "A\tC", "G\tT", "A\tT", "C\tG")
_MISSING = 0.002
_AT_ONCE = 4096


def write_genotypes(
    bed: Path,
    samples: Sequence[str],
    n_snps: int,
    random_seed: int,
    risk_alleles: NDArray[np.integer] | None = None,
) -> None:
    """Write a PLINK 1 file set. Given each sample's ``risk_alleles``, one SNP on chromosome 19 has those."""
    # The variants are the same for every seed, so that one cohort's model can score another.
    chip, rng = np.random.default_rng(n_snps), np.random.default_rng([random_seed, n_snps, 1])
    ends = np.cumsum(_MEGABASES) * 10**6
    along = ((np.arange(n_snps) + chip.uniform(0.05, 0.95, n_snps)) * (ends[-1] / n_snps)).astype(np.int64)
    chromosomes = np.searchsorted(ends, along, side="right") + 1
    positions = along - np.concatenate([[0], ends])[chromosomes - 1] + 1
    planted = int(np.abs(along - (ends[RISK_CHROMOSOME - 1] - 13e6)).argmin())

    bed.parent.mkdir(parents=True, exist_ok=True)
    bed.with_suffix(".fam").write_text("".join(f"{name}\t{name}\t0\t0\t0\t-9\n" for name in samples))
    with bed.open("wb") as calls, bed.with_suffix(".bim").open("w") as variants:
        calls.write(BED_MAGIC)
        for start in range(0, n_snps, _AT_ONCE):
            numbers = range(start, min(start + _AT_ONCE, n_snps))
            copies = _draw(rng, chip.uniform(0.02, 0.5, (len(numbers), 1)), len(samples))
            names = [f"sim{number + 1}" for number in numbers]
            alleles = [_ALLELES[kind] for kind in chip.integers(len(_ALLELES), size=len(numbers))]
            if risk_alleles is not None and planted in numbers:
                row = planted - start
                copies[row], names[row], alleles[row] = risk_alleles, RISK_VARIANT, f"{RISK_ALLELE}\tT"
            calls.write(bed_rows(copies))
            places = zip(chromosomes[numbers].tolist(), positions[numbers].tolist(), strict=True)
            variants.writelines(
                f"{chromosome}\t{name}\t0\t{position}\t{pair}\n"
                for (chromosome, position), name, pair in zip(places, names, alleles, strict=True)
            )


def _draw(rng: np.random.Generator, frequency: NDArray[np.float64], n_people: int) -> NDArray[np.uint8]:
    """Draw copies in Hardy-Weinberg equilibrium, and 3 for a missing call, from one number for each."""
    called = 2**16 * (1 - _MISSING)
    chance = rng.integers(2**16, size=(len(frequency), n_people), dtype=np.uint16)
    copies: NDArray[np.uint8] = (chance >= np.uint16(called)).view(np.uint8)
    for share in ((1 - frequency) ** 2, 1 - frequency**2):
        copies += chance >= (called * share).astype(np.uint16)
    return copies
