"""Finding a model's SNPs among another cohort's, whichever allele and strand that one lists."""

import pandas as pd

SAME, SWAPPED, FLIPPED, FLIPPED_AND_SWAPPED = "same", "swapped", "strand flipped", "strand flipped, swapped"
ASSUMED, AMBIGUOUS = "ambiguous, strand taken from the others", "ambiguous, left out"
OTHER_ALLELES, ABSENT = "other alleles", "absent"
UNSEEN_ALLELES = ("0", ".")
"""What PLINK and VCF write for the second allele of a variant that nobody in the file carries."""

_COMPLEMENT = {"A": "T", "C": "G", "G": "C", "T": "A"}
_WITNESSES = 20  # SNPs that must agree on the strand before it is assumed for the others
_WAYS = {
    SAME: (False, False),
    SWAPPED: (False, True),
    FLIPPED: (True, False),
    FLIPPED_AND_SWAPPED: (True, True),
}


def match_alleles(wanted: pd.DataFrame, offered: pd.DataFrame) -> pd.DataFrame:
    """Return, per wanted SNP, its ``status``, the offered ``variant`` (-1 for none) and whether to ``swap``.

    Both tables have the columns chromosome, position, first and second; `offered` is indexed by variant.
    An A/T or C/G SNP looks the same on either strand. It is used only if all the other SNPs are on one
    strand. Frequencies are not consulted: they vary with ancestry, and would make one person's result depend
    on who else is in the file.
    """
    at: dict[tuple[int, int], list[tuple[int, tuple[str, str]]]] = {}
    for row in offered.itertuples():
        at.setdefault((row.chromosome, row.position), []).append((row.Index, (row.first, row.second)))

    def find(snp: tuple[int, int, str, str], flips: tuple[bool, ...]) -> tuple[str, int, bool]:
        here = at.get(snp[:2], [])
        for whole in (True, False):
            for status, (flip, swap) in _WAYS.items():
                expected = _read_as(snp[2:], flip, swap) if flip in flips else None
                for variant, alleles in here if expected else ():
                    if alleles == expected or (not whole and _fits_in_part(alleles, expected)):
                        return status, variant, swap
        return OTHER_ALLELES if here else ABSENT, -1, False

    snps = list(wanted[["chromosome", "position", "first", "second"]].itertuples(index=False, name=None))
    found = [find(snp, (False, True)) for snp in snps]
    ambiguous = [_COMPLEMENT.get(first) == second for _, _, first, second in snps]
    strands = [
        _WAYS[status][0]
        for (status, variant, _), unsure, snp in zip(found, ambiguous, snps, strict=True)
        if variant >= 0 and not unsure and _read_as(snp[2:], True, False)
    ]
    agreed = len(set(strands)) == 1 and len(strands) >= min(_WITNESSES, len(snps) / 2)
    for number, snp in enumerate(snps):
        if ambiguous[number] and found[number][1] >= 0:
            found[number] = (ASSUMED, *find(snp, (strands[0],))[1:]) if agreed else (AMBIGUOUS, -1, False)
    return pd.DataFrame(found, wanted.index, ["status", "variant", "swap"])


def _read_as(alleles: tuple[str, str], flip: bool, swap: bool) -> tuple[str, str] | None:
    """How a file would list these alleles. Insertions and deletions are not followed to the other strand."""
    first, second = alleles[::-1] if swap else alleles
    if not flip:
        return first, second
    return (_COMPLEMENT[first], _COMPLEMENT[second]) if {first, second} <= _COMPLEMENT.keys() else None


def _fits_in_part(alleles: tuple[str, str], expected: tuple[str, str] | None) -> bool:
    pairs = zip(alleles, expected or alleles, strict=True)
    return [own == other for own, other in pairs if own not in UNSEEN_ALLELES] == [True]
