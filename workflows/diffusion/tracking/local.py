"""The local models of one scan, each fitted once, when a tracker first asks for it."""

import math
from functools import cached_property

import numpy as np
from nibabel import orientations

from brainbraid.workflows.diffusion.gradients import Gradients
from brainbraid.workflows.diffusion.series import voxel_signal
from brainbraid.workflows.diffusion.tracking import shells
from brainbraid.workflows.diffusion.tracking.field import Field, as_matrix, as_vector
from brainbraid.workflows.diffusion.tracking.odfs import Deconvolution, Odfs, estimate_response
from brainbraid.workflows.diffusion.tracking.peaks import MIN_HEIGHT, Peaks, find_peaks
from brainbraid.workflows.diffusion.tracking.separation import separate_peaks
from brainbraid.workflows.diffusion.tracking.settings import TrackingSettings
from brainbraid.workflows.diffusion.tracking.shells import Shell, Unsuitable
from brainbraid.workflows.diffusion.tracking.tensors import Tensors, fit_tensors
from brainbraid.workflows.images import Array, Image


class LocalModels:
    """The masked voxels of a scan, packed into rows, and the models of their signal.

    The rows run along the axes nearest to right, anterior and superior, so nothing that follows can
    tell in which order the scan was stored. ``mask`` holds only voxels with a positive reference.
    """

    def __init__(
        self,
        dwi: Image,
        gradients: Gradients,
        mask: Array,
        settings: TrackingSettings,
        noise: float | None = None,
    ) -> None:
        self.gradients = gradients
        self.settings = settings
        self._raw_noise = noise or 0.0
        self._dwi = dwi
        self._odfs: dict[int, Odfs] = {}
        self._peaks: dict[int, Peaks] = {}
        self.facts: dict[str, str] = {}
        """Which volumes each model was given."""

        turn = orientations.io_orientation(dwi.affine)
        to_stored = orientations.inv_ornt_aff(turn, dwi.shape)
        voxels = np.argwhere(orientations.apply_orientation(mask, turn))
        stored = np.einsum("ij,vj->iv", to_stored[:3, :3], voxels) + to_stored[:3, 3:]
        self._stored = tuple(stored.round().astype(int))

        corner = voxels.min(axis=0) - 1
        self.voxels = voxels - corner
        """(rows, 3) positions in the field."""
        rows = np.full(self.voxels.max(axis=0) + 2, -1, np.int32)
        rows[tuple(self.voxels.T)] = np.arange(len(voxels))
        affine = dwi.affine @ to_stored
        self.field = Field(
            rows,
            as_matrix(np.linalg.inv(affine)),
            as_matrix(affine),
            as_vector(affine @ [*corner, 1]),
            float(settings.step),
            math.cos(math.radians(settings.max_angle)),
            math.cos(math.radians(settings.max_drawn_angle)),
            float(settings.min_fa),
        )

    def signal(self, volumes: Array) -> Array:
        """The (rows, volumes) values of some volumes."""
        return voxel_signal(self._dwi.data, self._stored, volumes)

    def on_grid(self, values: Array) -> Array:
        """Put one value or vector per row back on the scan's own grid, with zeros outside the mask."""
        volume = np.zeros(self._dwi.shape + values.shape[1:], values.dtype)
        volume[self._stored] = values
        return volume

    @cached_property
    def tensors(self) -> Tensors:
        used = self.gradients[shells.tensor_volumes(self.gradients)]
        self.facts["Tensor fitted to"] = (
            f"b = {', '.join(map(str, used.shells()))}, {used.count_directions()} directions"
        )
        return fit_tensors(self._dwi.data, self._stored, self.gradients)

    @cached_property
    def shell(self) -> Shell:
        """The shell for the models of crossing fibres."""
        volumes = shells.crossing_volumes(self.gradients)
        reference = self.signal(np.flatnonzero(self.gradients.reference)).mean(axis=1)
        reference = np.maximum(reference, 1e-3 * np.median(reference))
        # Noise lifts an attenuation over 1 only in a dark voxel, which must not get a towering ODF.
        attenuation = np.clip(self.signal(volumes) / reference[:, None], 0, 1.2)
        shell = Shell(self.gradients[volumes], np.ascontiguousarray(attenuation), reference)
        self.facts["Crossing fibres fitted to"] = str(shell)
        return shell

    @cached_property
    def residual_noise(self) -> float:
        """The noise that is left in the data as they are."""
        return shells.residual_noise(self.shell)

    @property
    def noise(self) -> float:
        """The noise that tilts fitted directions.

        Denoising empties the residuals, but leaves the noise in the few components that set a direction.
        """
        return max(self.residual_noise, self._raw_noise)

    @cached_property
    def finest_order(self) -> int:
        """The highest order of ODF that the directions determine."""
        return next((order for order in (8, 6) if shells.determines(self.shell.gradients, order)), 4)

    def response(self, order: int) -> Array:
        """The signal of one fibre, which every ODF is deconvolved by."""
        shell = self.shell
        if not shells.determines(shell.gradients, 4):
            raise Unsuitable(
                "too few directions. An ODF needs 15 or more, well spread, on one shell, and the "
                f"scan's best has {shell.gradients.count_directions()} at b = {shell.b}"
            )
        return estimate_response(shell, self.tensors, order)

    @cached_property
    def separated_peaks(self) -> Array:
        """(rows, peaks, 4): the directions and weights of the peaks that make up the order-4 ODF."""
        return separate_peaks(self.shell, self.response(4), self.noise)

    def odfs(self, order: int) -> Odfs:
        """Fibre ODFs in spherical harmonics up to an order."""
        if order not in self._odfs:
            model = Deconvolution(self.shell.gradients.bvecs, self.response(order))
            self._odfs[order] = Odfs(model, model.fit(self.shell.attenuation))
        return self._odfs[order]

    def peaks(self, order: int) -> Peaks:
        """The peaks of those ODFs."""
        if order not in self._peaks:
            odfs = self.odfs(order)
            self._peaks[order] = find_peaks(odfs.coefficients, order, MIN_HEIGHT * odfs.model.fibre_height)
        return self._peaks[order]
