"""What an imaging workflow is given. Nothing here imports an imaging library."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


class ScanError(ValueError):
    """A scan cannot be processed. The message gives the file, the cause and what to do."""


@dataclass(frozen=True)
class Scan:
    """One image with its sidecar fields, inheritance already applied."""

    path: Path
    metadata: dict[str, Any] = field(default_factory=dict)
    bval: Path | None = None
    bvec: Path | None = None


@dataclass(frozen=True)
class FieldMap:
    """The images of one BIDS field map, by suffix (``epi``, ``phasediff``, ``magnitude1``, ...)."""

    images: tuple[tuple[str, Scan], ...]


@dataclass(frozen=True)
class Anatomy:
    """The results of a T1w that other modalities build on. The images lie on its grid."""

    t1w: Path
    """Bias-corrected, skull still on."""
    mask: Path
    tissues: Path
    """4D probabilities of CSF, grey matter and white matter."""
    atlas: Path
    """The 113 regions."""
    atlas_dk: Path
    """Desikan-Killiany and subcortical labels, by FreeSurfer's numbers."""
    to_template: Path
    """The map from its points to the template's, which ``Transform.load`` reads."""


ANATOMY_FILES = {
    "t1w": "desc-preproc_T1w.nii.gz",
    "mask": "desc-brain_mask.nii.gz",
    "tissues": "desc-tissues_probseg.nii.gz",
    "atlas": "atlas-HO113_dseg.nii.gz",
    "atlas_dk": "atlas-DK_dseg.nii.gz",
    "to_template": "from-T1w_to-template_mode-points_xfm.npz",
}
"""The derivative that holds each field of :class:`Anatomy`."""
