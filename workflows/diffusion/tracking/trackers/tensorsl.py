"""Interpolated streamlines on the tensor."""

from brainbraid.workflows.diffusion.tracking.compiled import inline
from brainbraid.workflows.diffusion.tracking.field import Field, Vector, moved
from brainbraid.workflows.diffusion.tracking.local import LocalModels
from brainbraid.workflows.diffusion.tracking.loop import Tracker, tracking_loop
from brainbraid.workflows.diffusion.tracking.tensors import TensorModel, start_on_tensor, steer_by_tensor


def prepare(models: LocalModels) -> Tracker:
    """Take fixed Euler steps along the principal eigenvector of the interpolated field (Conturo 1999).

    We interpolate the tensors, where Conturo interpolates the images and fits again.
    """
    model = models.tensors.components, models.tensors.principal
    return Tracker(_TRACE, model, {"MaximumAngle": models.settings.max_angle})


@inline
def _advance(
    model: TensorModel, field: Field, position: Vector, heading: Vector, chance: int
) -> tuple[Vector, Vector]:
    direction = steer_by_tensor(model, field, position, heading)
    return moved(field, position, field.step, direction), direction


_TRACE = tracking_loop(start_on_tensor, _advance)
