import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from brainbraid.workflows import atlas
from brainbraid.workflows.diffusion.gradients import Gradients, write_gradients
from brainbraid.workflows.images import Image
from brainbraid.workflows.registration import Transform
from brainbraid.workflows.scans import Anatomy, Scan


class Head:
    """The template with fibres, which can be scanned in any pose and under any field."""

    shape = (44, 54, 42)
    affine = from_matvec(4 * np.eye(3), [-86, -124, -76])
    centre = np.array([0.0, -20, 10])

    def __init__(self):
        priors = atlas.tissue_priors().crop((slice(None, None, 2),) * 3)
        self.sharp = priors
        self.tissues = priors.like(ndimage.gaussian_filter(priors.data, (0.7, 0.7, 0.7, 0)))
        self.points = apply_affine(self.affine, np.moveaxis(np.indices(self.shape), 0, -1))
        self.mask = self.tissues_at(self.points).sum(axis=-1) > 0.5

    @staticmethod
    def table(n=20, shells=(1000,), references=1):
        """Evenly spread directions for each shell, after the references."""
        z, angle = (np.arange(n) + 0.5) / n, np.arange(n) * np.pi * (3 - np.sqrt(5))
        vectors = np.column_stack([np.sqrt(1 - z**2) * np.cos(angle), np.sqrt(1 - z**2) * np.sin(angle), z])
        vectors[::2] *= -1
        bvals = np.concatenate([np.zeros(references), np.repeat(shells, n)])
        return Gradients(bvals, np.vstack([np.zeros((references, 3)), *[vectors] * len(shells)]), bvals > 0)

    def tissues_at(self, points):
        voxels = np.moveaxis(apply_affine(np.linalg.inv(self.tissues.affine), points), -1, 0)
        maps = np.moveaxis(self.tissues.data, 3, 0)
        return np.stack([ndimage.map_coordinates(one, voxels, order=1) for one in maps], axis=-1)

    @staticmethod
    def fibres(points):
        """Skew straight lines that fill space, running from side to side through the centre."""
        x, y, z = np.moveaxis((points - Head.centre) / 35, -1, 0)
        vectors = np.stack([1 + x**2, x * y - z, y + x * z], -1)
        return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)

    @staticmethod
    def field(points):
        """Hz: a peak above the sinuses, and a trough behind."""
        peak, trough = (((points - spot) ** 2).sum(axis=-1) for spot in ([0, 40, -10], [20, -80, 10]))
        return 45 * np.exp(-peak / (2 * 25**2)) - 25 * np.exp(-trough / (2 * 30**2))

    def scan(self, table, poses=None, eddy=None, shift=None, noise=8.0, seed=0):
        """``poses`` and ``eddy`` take points of the head to the scan; ``shift`` is in mm per Hz along y."""
        volumes = []
        for row, (b, vector) in enumerate(zip(table.bvals, table.bvecs, strict=True)):
            if row == 0 or poses is not None:
                pose = np.eye(4) if poses is None else poses[row]
                whole = pose if eddy is None else eddy[row] @ pose
                points = seen = apply_affine(np.linalg.inv(whole), self.points)
                for _ in range(12 * bool(shift)):
                    points = seen - self.field(points)[..., None] * [0, shift, 0]
                density = np.gradient(points[..., 1], 4, axis=1) if shift else 1 / np.linalg.det(whole)
                (fluid, grey, white), fibres = (
                    np.moveaxis(self.tissues_at(points), -1, 0),
                    self.fibres(points),
                )
            cosine = fibres @ (pose[:3, :3].T @ vector)
            signal = 2000 * fluid * np.exp(-b * 3e-3) + 900 * grey * np.exp(-b * 0.8e-3)
            volumes.append(density * (signal + 650 * white * np.exp(-b * (0.35e-3 + 1.25e-3 * cosine**2))))
        data = np.stack(volumes, axis=-1)
        real, imaginary = np.random.default_rng(seed).normal(0, noise, (2, *data.shape))
        return Image(np.hypot(data + real, imaginary).astype(np.float32), self.affine)

    @staticmethod
    def save(path, image, table=None, axes="RAS", **metadata):
        """Write a scan with its voxel axes in this order."""
        order = nib.orientations.ornt_transform(
            nib.io_orientation(image.affine), nib.orientations.axcodes2ornt(axes)
        )
        stored = nib.Nifti1Image(image.data, image.affine).as_reoriented(order)
        stored.to_filename(path)
        if table is None:
            return Scan(path, metadata)
        bval, bvec = path.with_suffix(".bval"), path.with_suffix(".bvec")
        write_gradients(table, stored.affine, bval, bvec)
        return Scan(path, metadata, bval, bvec)


@pytest.fixture(scope="session")
def head():
    return Head()


@pytest.fixture(scope="session")
def still(head):
    """A scan of 20 directions with no motion or distortion."""
    return head.scan(head.table())


@pytest.fixture(scope="session")
def anatomy(head, tmp_path_factory):
    """The results of a T1w of the same head, which lay far from the origin and tilted."""
    folder, every_other = tmp_path_factory.mktemp("anatomy"), (slice(None, None, 2),) * 3
    t1w, labels = atlas.template().crop(every_other), atlas.template_labels("HO113").crop(every_other)
    affine = from_matvec(nib.eulerangles.euler2mat(0.1, 0, 0.15), [200, -90, 40]) @ t1w.affine
    maps = {"t1w": t1w.data, "mask": t1w.data > 0, "tissues": head.sharp.data, "atlas": labels.data}
    paths = {name: Image(data, affine).save(folder / f"{name}.nii") for name, data in maps.items()}
    to_template = Transform(t1w.affine @ np.linalg.inv(affine)).save(folder / "to_template.npz")
    return Anatomy(**paths, atlas_dk=paths["atlas"], to_template=to_template)


@pytest.fixture
def real(shared):
    """Find a person's real diffusion scans by a pattern."""

    def find(pattern):
        stems = [
            str(path).removesuffix(".nii.gz") for path in sorted(shared.glob(f"scans/*/dwi/{pattern}.nii.gz"))
        ]
        return tuple(
            Scan(
                Path(f"{s}.nii.gz"),
                json.loads(Path(f"{s}.json").read_text()),
                Path(f"{s}.bval"),
                Path(f"{s}.bvec"),
            )
            for s in stems
        )

    return find
