"""Writing the simulated cohort as a BIDS dataset."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from brainbraid.pipeline.atomic import replacing, write_json, write_text
from brainbraid.pipeline.errors import CannotWriteError, UsageError
from brainbraid.pipeline.simulate.cohort import ATROPHIED, LOW_UPTAKE, Person, draw_cohort
from brainbraid.pipeline.simulate.diffusion import BUNDLES, gradient_table, simulate_dwi
from brainbraid.pipeline.simulate.genotypes import RISK_ALLELE, RISK_VARIANT, write_genotypes
from brainbraid.pipeline.simulate.head import make_head, simulate_t1w
from brainbraid.pipeline.simulate.pet import TRACER, draw_poses, simulate_pet
from brainbraid.pipeline.table_writing import write_table
from brainbraid.workflows.diffusion.gradients import write_gradients
from brainbraid.workflows.images import Image

log = logging.getLogger(__name__)

GENOTYPES = Path("sourcedata/genotypes/genotypes.bed")
_SNPS = 5000
_WITHOUT_GENOTYPES = 10  # one pair in so many

_README = """\
A cohort simulated by brainbraid from the ICBM 2009a template. It holds no real person.
What was planted in the patients is listed in derivatives/simulation/truth.json.
"""


def simulate(bids: Path, *, participants: int = 24, random_seed: int = 0) -> None:
    """Write a cohort of controls and patients with T1w, and for most of them DWI, PET and genotypes."""
    if participants < 1 or random_seed < 0:
        raise UsageError(
            f"Expected a positive count and a seed of 0 or more, not {participants} and {random_seed}."
        )
    if bids.exists() and (not bids.is_dir() or any(bids.iterdir())):
        raise CannotWriteError(f"{bids} is not an empty folder. Name a new one for the simulated cohort.")
    people = draw_cohort(participants, random_seed)
    # A folder that is already there may be a mount point, which cannot be replaced.
    with nullcontext(bids) if bids.exists() else replacing(bids) as root:
        for number, person in enumerate(people, 1):
            _write_scans(root, person)
            log.info("Simulated sub-%s (%d of %d)", person.label, number, len(people))
        typed = [person for index, person in enumerate(people) if (index // 2 + 1) % _WITHOUT_GENOTYPES]
        copies = np.array([person.risk_alleles for person in typed])
        write_genotypes(root / GENOTYPES, [person.label for person in typed], _SNPS, random_seed, copies)
        _write_description(root, people)


def _write_scans(root: Path, person: Person) -> None:
    def write(datatype: str, name: str, image: Image, sidecar: dict[str, Any]) -> Path:
        path = root / f"sub-{person.label}" / datatype / f"sub-{person.label}_{name}.json"
        write_json(path, {"InstitutionName": person.site.name, **sidecar})
        image.save(path.with_suffix(".nii.gz"))
        return path

    head = make_head(person)
    write("anat", "T1w", simulate_t1w(person, head), {})
    if person.has_dwi:
        gradients = gradient_table()
        image, sidecar = simulate_dwi(person, head, gradients)
        path = write("dwi", "dwi", image, sidecar)
        write_gradients(gradients, image.affine, path.with_suffix(".bval"), path.with_suffix(".bvec"))
    if person.pet_frames:
        write("pet", f"trc-{TRACER}_pet", *simulate_pet(person, head, draw_poses(person)))


def _write_description(root: Path, people: Sequence[Person]) -> None:
    rows = [
        {
            "participant_id": f"sub-{person.label}",
            "diagnosis": "patient" if person.severity else "control",
            "age": person.age,
            "sex": person.sex,
            "site": person.site.name,
        }
        for person in people
    ]
    truth = {
        "regions": ATROPHIED,
        "edges": [bundle.weakened for bundle in BUNDLES if bundle.weakened],
        "pet_regions": LOW_UPTAKE + ATROPHIED,  # Lost grey matter takes up no tracer.
        "snp": RISK_VARIANT,
        "risk_allele": RISK_ALLELE,
    }
    write_json(root / "derivatives" / "simulation" / "truth.json", truth)
    write_json(root / "dataset_description.json", {"Name": "Simulated cohort", "BIDSVersion": "1.10.0"})
    write_text(root / "README", _README)
    write_table(root / "participants.tsv", pd.DataFrame(rows))
