"""One `cdmf` fit at the size of the dissertation's cohort, and with ten times its people."""

from collections.abc import Iterator

from benchmarks.timing import Bench, Growth, timed
from brainbraid.models import CollectiveFactorization
from brainbraid.models.deep.generators import factor_cohort


def rows(bench: Bench) -> Iterator[Growth]:
    people, widths = (40, (20, 30)) if bench.quick else (770, (333, 6328, 600))
    small, large = (
        timed(CollectiveFactorization(device="cpu").fit, *factor_cohort(n=n, widths=widths))[0]
        for n in (people, 10 * people)
    )
    yield Growth(
        f"`cdmf`, {sum(widths):,} features: {people} and {10 * people:,} people", "Python", small, large, 10
    )
