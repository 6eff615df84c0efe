"""Interpolated streamlines on the tensor."""

from brainbraid.workflows.diffusion.compiled import inline
from brainbraid.workflows.diffusion.tracking.field import Field
from brainbraid.workflows.diffusion.tracking.lanes import HEADING, POSITION, Lanes
from brainbraid.workflows.diffusion.tracking.local import LocalModels
from brainbraid.workflows.diffusion.tracking.loop import Tracker, euler_step, tracking_loop
from brainbraid.workflows.diffusion.tracking.tensors import (
    start_on_tensor,
    steer_by_tensor,
    tensor_table,
)
from brainbraid.workflows.images import Array


def prepare(models: LocalModels) -> Tracker:
    """Take fixed Euler steps along the principal eigenvector of the interpolated field (Conturo 1999).

    We interpolate the tensors, where Conturo interpolates the images and fits again.
    """
    model = tensor_table(models.tensors)
    return Tracker(_TRACE, model, {"MaximumAngle": models.settings.max_angle})


@inline
def _advance(table: Array, field: Field, lanes: Lanes) -> None:
    steer_by_tensor(table, field, lanes, POSITION, HEADING)
    euler_step(field, lanes, field.min_cosine)


_TRACE = tracking_loop(start_on_tensor, _advance)
