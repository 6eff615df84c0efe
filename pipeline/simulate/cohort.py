"""Who is in the simulated cohort, and what is planted in its patients."""

import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from brainbraid.workflows.atlas import REGIONS

ATROPHIED = (
    "Left_Hippocampus",
    "Right_Hippocampus",
    "Left_Middle_Temporal_Gyrus_posterior_division",
    "Right_Middle_Temporal_Gyrus_posterior_division",
)
"""The regions where patients have lost grey matter."""

LOW_UPTAKE = (
    "Left_Precuneous_Cortex",
    "Right_Precuneous_Cortex",
    "Left_Angular_Gyrus",
    "Right_Angular_Gyrus",
)
"""The regions where patients take up less tracer."""

_ATROPHY, _ATROPHY_PER_ALLELE = 0.45, 0.06
_RISK_FREQUENCY = (0.15, 0.65)  # in controls and in patients


@dataclass(frozen=True)
class Site:
    """A scanner's signature."""

    name: str
    gain: float
    noise: float
    """Relative to the quieter site's."""
    grey_intensity: float
    """On the T1w, where white matter is 1."""
    pet_fwhm: float
    """In mm."""


SITES = (Site("north", 800, 1.0, 0.64, 6.0), Site("south", 1300, 1.25, 0.67, 7.0))


@dataclass(frozen=True)
class Person:
    """One participant. Every planted effect grows with ``severity``, which is 0 in controls."""

    label: str
    severity: float
    age: float
    sex: str
    site: Site
    has_dwi: bool
    pet_frames: int
    """0 for a person without PET."""
    random_seed: int
    risk_alleles: int = 0
    """Copies of the planted variant, which patients carry more often. Each adds to the atrophy."""

    def random(self, purpose: str) -> np.random.Generator:
        """Open a stream of this person's own, so that a new modality changes none of the others."""
        return np.random.default_rng([self.random_seed, zlib.crc32(f"{self.label} {purpose}".encode())])

    def planted(self, regions: tuple[str, ...]) -> NDArray[np.float64]:
        """Tabulate the severity by label, with 0 outside the given regions."""
        return np.array([self.severity * (name in regions) for name in ("", *REGIONS)])

    def atrophy(self) -> NDArray[np.float64]:
        """Tabulate by label the share of grey matter that disease and the risk variant have taken."""
        loss = _ATROPHY * self.severity + _ATROPHY_PER_ALLELE * self.risk_alleles
        return np.array([loss * (name in ATROPHIED) for name in ("", *REGIONS)])


def draw_cohort(size: int, random_seed: int) -> list[Person]:
    """Draw pairs of a control and a patient, alike in age, sex, site and the scans that they have."""
    rng = np.random.default_rng(random_seed)
    genes = np.random.default_rng([random_seed, 1])
    people = []
    for index in range(size):
        pair, is_patient = divmod(index, 2)
        # Steps of the golden ratio spread the ages evenly at any cohort size.
        age = 55 + 30 * ((0.4 + 0.618 * pair) % 1) + rng.normal(0, 2)
        people.append(
            Person(
                label=f"{index + 1:0{max(2, len(str(size)))}d}",
                severity=is_patient * rng.uniform(0.85, 1.15),
                age=round(age, 1),
                sex="FM"[pair // 2 % 2],
                site=SITES[pair % 2],
                has_dwi=(pair + pair // 4) % 4 != 3,
                pet_frames=(1, 4, 0)[pair % 3],
                random_seed=random_seed,
                risk_alleles=int(genes.binomial(2, _RISK_FREQUENCY[is_patient])),
            )
        )
    return people
