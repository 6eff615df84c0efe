"""FACT on the peaks of an ODF."""

from brainbraid.workflows.diffusion.tracking.field import with_outside
from brainbraid.workflows.diffusion.tracking.local import LocalModels
from brainbraid.workflows.diffusion.tracking.loop import Tracker
from brainbraid.workflows.diffusion.tracking.trackers.tensorfact import FACT


def prepare(models: LocalModels) -> Tracker:
    """Run straight through each voxel along the nearest peak of its order-4 fibre ODF."""
    return Tracker(
        FACT, with_outside(models.separated_peaks), {"MaximumAngle": models.settings.max_angle, "ODFOrder": 4}
    )
