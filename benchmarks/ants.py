"""The ANTs programs as a peer, with the settings that ANTsPy gives them by default."""

import shutil
from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec
from scipy.io import loadmat

from benchmarks.timing import Cost, measure
from brainbraid.workflows.images import Array

_MATTES = "-m mattes[fixed.nii,moving.nii,1,32"
_REGISTER = "antsRegistration -d 3 --float 1 -u 0 -z 1 -o ants -r [fixed.nii,moving.nii,1]"
_RIGID = f"{_MATTES},regular,0.2] -t Rigid[0.25] -c 2100x1200x1200x10 -s 3x2x1x0 -f 6x4x2x1"
_AFFINE = f"{_MATTES},regular,0.2] -t Affine[0.25] -c 2100x1200x1200x0 -s 3x2x1x0 -f 4x2x2x1"
_SYN = f"{_MATTES}] -t SyN[0.2,3,0] -c [40x20x0,1e-7,8] -s 2x1x0 -f 4x2x1"


def installed() -> bool:
    return shutil.which("antsRegistration") is not None


def segment(folder: Path) -> Cost:
    """From t1w.nii, mask.nii and the template moving.nii to a warp and classes.nii."""
    steps = [
        "N4BiasFieldCorrection -d 3 -i t1w.nii -s 4 -c [50x50x50x50,1e-7] -b [1x1x1] -r 0 -o even.nii",
        "MultiplyImages 3 even.nii mask.nii fixed.nii",
        f"{_REGISTER} {_AFFINE} {_SYN}",
        "Atropos -d 3 -a even.nii -x mask.nii -i kmeans[3] -m [0.2,1x1x1] -c [5,0] -o classes.nii",
    ]
    return Cost.of_steps([measure(*step.split(), cwd=folder) for step in steps])


def rigid(folder: Path) -> Array:
    """The matrix that takes RAS points of fixed.nii to those of moving.nii."""
    measure(*f"{_REGISTER} {_RIGID}".split(), cwd=folder)
    stored = loadmat(folder / "ants0GenericAffine.mat")
    parameters, centre = stored["AffineTransform_float_3_3"].ravel(), stored["fixed"].ravel()
    linear, lps = parameters[:9].reshape(3, 3), np.diag([-1, -1, 1, 1])
    return lps @ from_matvec(linear, parameters[9:] + centre - linear @ centre) @ lps
