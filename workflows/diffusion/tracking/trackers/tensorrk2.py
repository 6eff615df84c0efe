"""Second-order Runge-Kutta streamlines on the tensor."""

from brainbraid.workflows.diffusion.tracking.compiled import inline
from brainbraid.workflows.diffusion.tracking.field import Field, Vector
from brainbraid.workflows.diffusion.tracking.local import LocalModels
from brainbraid.workflows.diffusion.tracking.loop import Tracker, midpoint_step, tracking_loop
from brainbraid.workflows.diffusion.tracking.tensors import TensorModel, start_on_tensor, steer_by_tensor


def prepare(models: LocalModels) -> Tracker:
    """Integrate the principal eigenvector of a continuous tensor field by the midpoint rule (Basser 2000).

    Our field is trilinear where Basser's is a B-spline approximation, and the step is fixed.
    """
    model = models.tensors.components, models.tensors.principal
    return Tracker(_TRACE, model, {"MaximumAngle": models.settings.max_angle})


@inline
def _advance(
    model: TensorModel, field: Field, position: Vector, heading: Vector, chance: int
) -> tuple[Vector, Vector]:
    return midpoint_step(steer_by_tensor, model, field, position, heading)


_TRACE = tracking_loop(start_on_tensor, _advance)
