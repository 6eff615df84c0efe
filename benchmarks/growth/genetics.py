"""Quality control and association, from an array's worth of SNPs to an imputed genome (1.3 GB on disk)."""

from collections.abc import Iterator

from benchmarks.peers.genetics import FOLDS, PEOPLE, time_ours
from benchmarks.timing import Bench, Growth


def rows(bench: Bench) -> Iterator[Growth]:
    few = 1000 if bench.quick else 650_000
    small, large = (time_ours(bench.scratch / f"{count}.bed", count) for count in (few, 10 * few))
    job = f"Association in {FOLDS} folds of {PEOPLE} people: {few:,} and {10 * few:,} SNPs"
    yield Growth(job, "Python", small, large, 10)
