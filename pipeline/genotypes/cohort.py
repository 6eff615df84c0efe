"""A cohort's genotypes: one or more files, read as one array of variants by participants."""

import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from brainbraid.models.blocks import Ints
from brainbraid.models.genetics.calls import MOST_MISSING_SNPS, Codes, missing_shares
from brainbraid.pipeline.errors import DataError, NoInputError, UsageError
from brainbraid.pipeline.genotypes import vcf
from brainbraid.pipeline.genotypes.plink import FileSet, companions, read_samples
from brainbraid.pipeline.genotypes.samples import match_samples, sample_ids
from brainbraid.workflows.fingerprint import fingerprint
from brainbraid.workflows.messages import some

_ENDINGS = (".bed", ".pgen", *vcf.ENDINGS)
_MAIN_FILES = {
    **dict.fromkeys((".bim", ".fam"), (".bed", ".pgen")),
    **dict.fromkeys((".pvar", ".psam"), (".pgen", ".bed")),
}
_LISTED = 50


def locate(named: Path) -> Path:
    """Return the file of calls that a user means by any file of a set, or by their common prefix."""
    if named.is_file() and named.name.endswith(_ENDINGS):
        return named.absolute()
    options = [named.with_name(named.name + ending) for ending in _ENDINGS] if named.name else []
    plain = named.with_suffix("") if named.suffix == ".zst" else named
    options += [plain.with_suffix(ending) for ending in _MAIN_FILES.get(plain.suffix, ())]
    if found := [option for option in options if option.is_file()]:
        return found[0].absolute()
    if not named.exists():
        raise NoInputError(f"The genotypes {named} do not exist.")
    raise UsageError(
        f"{named} is not a file of genotypes. Name files that end in {', '.join(_ENDINGS)}; "
        "`plink2 --make-pgen` converts other formats."
    )


def match_ids(path: Path, people: pd.DataFrame) -> list[str]:
    """Say who has no sample and which sample is nobody's, without reading any calls."""
    if path.name.endswith(vcf.ENDINGS):
        samples = pd.DataFrame({"fid": "0", "iid": vcf.sample_names(vcf.open_vcf(path))})
    else:
        samples = read_samples(companions(path)[1])
    return _unmatched(samples, match_samples(samples, sample_ids(people), path), people)


def _unmatched(samples: pd.DataFrame, lines: pd.Series, people: pd.DataFrame) -> list[str]:
    lists = {
        "samples of the genotypes are no participant's": samples["iid"].drop(lines),
        "participants have no genotypes": people.index.get_level_values(0).difference(lines.index),
    }
    return [f"{len(who)} {what}: {some(who, _LISTED)}." for what, who in lists.items() if len(who)]


class Genotypes:
    """The calls of the participants who have a sample. Indexing with variants reads them from disk.

    Attributes
    ----------
    participants : pandas.Index
        Whom the columns are.
    notes : list of str
        Who and what is left out.
    copies : list of Path
        The folders in ``scratch`` that these files need.
    """

    def __init__(self, named: Sequence[Path], people: pd.DataFrame, scratch: Path | None = None) -> None:
        """Open the files, which split the variants among them.

        Copies of VCF files stay in ``scratch`` for the next run. Without it they last as long as this object.
        """
        if scratch is None:
            scratch = Path(tempfile.mkdtemp(prefix="brainbraid-"))
            weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        self.paths = list(dict.fromkeys(map(locate, named)))
        converted = {
            path: vcf.convert(path, scratch) for path in self.paths if path.name.endswith(vcf.ENDINGS)
        }
        self.copies = [bed.parent for bed in converted.values()]
        parts = [FileSet(converted.get(path, path), path) for path in self.paths]
        skipped = sum((Counter(part.skipped) for part in parts), Counter[str]())
        self._parts = sorted(filter(len, parts), key=lambda part: (part.chromosomes[0], part.positions[0]))
        if not self._parts:
            raise DataError(
                f"{some(self.paths)}: no variant has two alleles and a position on chromosomes 1 to 22."
            )
        first = self._parts[0]
        if other := next((part for part in self._parts if not part.samples.equals(first.samples)), None):
            raise DataError(
                f"{first.origin} and {other.origin} must list the same samples in the same order. Several "
                "files may split the variants among them, but not the people: merge those first."
            )
        lines = match_samples(first.samples, sample_ids(people), first.origin).sort_values()
        self.participants = lines.index
        self.notes = _unmatched(first.samples, lines, people)
        self.notes += [f"{count:,} variants {why} are not used." for why, count in skipped.items()]
        for part in self._parts:
            part.restrict(lines.to_numpy())
        self._starts = np.cumsum([0, *map(len, self._parts)])
        self.chromosomes = np.concatenate([part.chromosomes for part in self._parts])
        self.positions = np.concatenate([part.positions for part in self._parts])
        self.shape = (int(self._starts[-1]), len(lines))

    def __getitem__(self, variants: Ints) -> Codes:
        if len(self._parts) == 1 and len(variants):
            return self._parts[0].read(variants)
        codes = np.empty((len(variants), self.shape[1]), np.int8)
        for part, where, own in self._by_part(variants):
            codes[where] = part.read(own)
        return codes

    def ids(self, variants: Ints) -> list[str]:
        found = np.empty(len(variants), object)
        for part, where, own in self._by_part(variants):
            found[where] = part.ids(own)
        return list(found)

    def describe(self, variants: Ints) -> pd.DataFrame:
        """Return the id, chromosome, position, and first and second allele of some variants."""
        alleles = np.empty((2, len(variants)), object)
        for part, where, own in self._by_part(variants):
            alleles[0, where], alleles[1, where] = part.alleles(own, 0), part.alleles(own, 1)
        place = {"chromosome": self.chromosomes[variants], "position": self.positions[variants]}
        return pd.DataFrame(
            {"id": self.ids(variants), **place, "first": alleles[0], "second": alleles[1]}, variants
        )

    def digest(self) -> str:
        """Hash the content of the files, and whose the samples are."""
        files = [part.origin for part in self._parts]
        files += [own for path in files if not path.name.endswith(vcf.ENDINGS) for own in companions(path)]
        return fingerprint(files, self.participants.tolist())

    def well_called(self) -> pd.Series:
        """Say, by participant, whether few enough of their calls are missing."""
        shares = missing_shares(self)
        if shares.min() > MOST_MISSING_SNPS:
            raise DataError(
                f"In {some(self.paths)} everyone lacks over {MOST_MISSING_SNPS:.0%} of the calls, as happens "
                "when different arrays are merged. Keep the variants they share, with `plink2 --geno`. "
                "If they are imputed dosages, call them all, with `plink2 --hard-call-threshold 0.49`."
            )
        return pd.Series(shares <= MOST_MISSING_SNPS, self.participants)

    def columns(self, index: pd.MultiIndex) -> tuple[Ints, list[str]]:
        """Return each row's column of the calls, or -1, and notes on whoever and whatever is left out."""
        labels, good = index.get_level_values(0), self.well_called()
        columns: Ints = self.participants.get_indexer(labels)
        notes = list(self.notes)
        if len(poor := good.index[~good]):
            notes.append(
                f"{len(poor)} participants lack over {MOST_MISSING_SNPS:.0%} of their calls, and count as "
                f"having no genotypes: {some(poor, _LISTED)}."
            )
        return np.where(good.to_numpy()[columns], columns, -1), notes

    def _by_part(self, variants: Ints) -> Iterator[tuple[FileSet, Ints, Ints]]:
        numbers = np.searchsorted(self._starts, variants, side="right") - 1
        for number in np.unique(numbers):
            where = np.flatnonzero(numbers == number)
            yield self._parts[number], where, variants[where] - self._starts[number]
