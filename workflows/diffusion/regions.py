"""The atlases on a diffusion scan, and how much of each region the scan covers."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec

from brainbraid.workflows import atlas
from brainbraid.workflows.diffusion.masking import grow
from brainbraid.workflows.diffusion.merging import CleanScan
from brainbraid.workflows.diffusion.parcellations import read_parcellation
from brainbraid.workflows.diffusion.tracking.tensors import fit_tensors
from brainbraid.workflows.images import Array, Image, load_image
from brainbraid.workflows.messages import some
from brainbraid.workflows.products import Derivative, Product
from brainbraid.workflows.registration import (
    Registration,
    Transform,
    register,
    register_to_template,
    resample_labels,
)
from brainbraid.workflows.scans import Anatomy
from brainbraid.workflows.threads import one_blas_thread

BUILT_IN = "HO113"
_WELL_COVERED = 0.9


@dataclass(frozen=True)
class Regions:
    """One atlas in the world of a scan."""

    atlas: str
    labels: Path
    """On the scan's grid, divided into voxels of at most 2 mm."""
    names: tuple[tuple[int, str], ...]
    uncovered: tuple[str, ...]
    """The regions of which the scan shows too little to count their connections."""


@one_blas_thread()
def place_atlases(
    clean: CleanScan, anatomy: Anatomy | None, own: tuple[Path, ...], folder: Path
) -> tuple[tuple[Regions, ...], Path, Product]:
    """Carry the 113 regions, and the user's ``own`` atlas (its image first), onto a scan.

    Returns the atlases, the mask to track in, and what was done.
    """
    b0, mask = load_image(clean.b0), clean.brain()
    flags = []
    if anatomy:
        t1w, brain = load_image(anatomy.t1w), load_image(anatomy.mask, None)
        found = register(t1w, b0, mask=brain.data)
        labels = load_image(anatomy.atlas, None)
        mask &= grow(resample_labels(brain, b0, found.transform.inverse()).data > 0, b0.spacing, 4.0)
    else:
        found = _to_template(clean)
        labels = atlas.template_labels("HO113")
        flags.append("There is no T1w: the atlas came straight from the template, which is less exact.")
    flags += found.flags
    sources = [(BUILT_IN, labels, dict(enumerate(atlas.REGIONS, 1)), found.transform)]
    if own:
        theirs, transform = read_parcellation(own[0]), found.transform
        if anatomy:
            warp = Transform.load(anatomy.to_template).inverse()
            transform = Transform(transform.matrix @ warp.matrix, warp.warp)
        names = {label: str(name) for label, name in theirs.names.items()}
        sources.append((atlas_name(own[0]), theirs.labels, names, transform))

    product = Product(
        flags=tuple(flags),
        facts={"Aligned with": "the T1w, rigidly" if anatomy else "the template, nonlinearly"},
        metrics={"registration_quality": found.quality},
    )
    covered, fine, placed = load_image(clean.covered, None), _finer(b0), []
    for name, labels, names, transform in sources:
        back = transform.inverse()
        on_scan = resample_labels(labels, b0, back)
        on_fine = resample_labels(labels, fine, back)
        tracked = np.isin(list(names), on_fine.data[resample_labels(b0.like(mask), fine).data])
        shares = _shares(labels, resample_labels(covered, labels, transform).data, list(names)) * tracked
        by_name = dict(zip(names.values(), shares, strict=True))
        uncovered = tuple(region for region, share in by_name.items() if share < atlas.MIN_COVERAGE)
        partial = [region for region, share in by_name.items() if atlas.MIN_COVERAGE <= share < _WELL_COVERED]
        placed.append(
            Regions(name, on_fine.save(folder / f"{name}_fine.nii"), tuple(names.items()), uncovered)
        )
        metadata = {
            "Description": f"The {name} atlas on the diffusion scan's grid.",
            "Uncovered": list(uncovered),
        }
        product += Product(
            (Derivative(f"atlas-{name}_dseg.nii.gz", on_scan.save(folder / f"{name}.nii.gz"), metadata),),
            flags=(
                f"The scan covers too little of {len(uncovered)} of the {name} regions, whose edges are n/a: "
                f"{some(uncovered)}.",
            )
            * bool(uncovered),
            facts={f"{name} regions covered only in part": some(partial) or "none"},
        )
    path = b0.like(mask).save(folder / "mask.nii.gz")
    product += Product((Derivative("desc-brain_mask.nii.gz", path, {"Type": "Brain"}),))
    return tuple(placed), path, product


def atlas_name(path: Path) -> str:
    """A BIDS label for a user's atlas: its ``atlas-`` entity, or else the letters and digits of its name."""
    entity = re.search(r"atlas-([A-Za-z0-9]+)", path.name)
    name = entity[1] if entity else re.sub(r"[^A-Za-z0-9]", "", path.name.split(".")[0].removesuffix("_dseg"))
    return f"Own{name}" if name.upper() in ("", BUILT_IN) else name


def _to_template(clean: CleanScan) -> Registration:
    """Register a likeness of a T1w: dark where water diffuses freely, and brighter with anisotropy.

    Unlike a b0, it is free of the coil's shading and shows the white matter.
    """
    dwi, mask = clean.image(), clean.brain()
    tensors = fit_tensors(dwi.data, mask.nonzero(), clean.gradients)
    fluid = np.clip(tensors.md / np.median(tensors.md) - 1, 0, 1.5) / 1.5
    likeness = np.zeros(dwi.shape, np.float32)
    likeness[mask] = 0.25 * fluid + (1 - fluid) * (0.6 + 0.4 * np.clip((tensors.fa - 0.1) / 0.3, 0, 1))
    return register_to_template(dwi.like(likeness), contrast="t1")


def _finer(image: Image) -> Image:
    parts = np.ceil(image.spacing / 2.05).astype(int)
    affine = image.affine @ from_matvec(np.diag(1 / parts), (1 / parts - 1) / 2)
    return Image(np.zeros(parts * image.shape, bool), affine)


def _shares(labels: Image, inside: Array, numbers: list[int]) -> Array:
    """The share of each label's voxels that is inside."""
    labelled = labels.data > 0
    values, size = labels.data[labelled].astype(np.intp), max(numbers) + 1
    within, total = np.bincount(values, inside[labelled], size), np.bincount(values, minlength=size)
    return np.asarray(within[numbers] / np.maximum(total[numbers], 1))
