"""Second-order Runge-Kutta streamlines on the tensor."""

from brainbraid.workflows.diffusion.compiled import inline
from brainbraid.workflows.diffusion.tracking.field import Field
from brainbraid.workflows.diffusion.tracking.lanes import Lanes
from brainbraid.workflows.diffusion.tracking.local import LocalModels
from brainbraid.workflows.diffusion.tracking.loop import Tracker, midpoint_step, tracking_loop
from brainbraid.workflows.diffusion.tracking.tensors import (
    start_on_tensor,
    steer_by_tensor,
    tensor_table,
)
from brainbraid.workflows.images import Array


def prepare(models: LocalModels) -> Tracker:
    """Integrate the principal eigenvector of a continuous tensor field by the midpoint rule (Basser 2000).

    Our field is trilinear where Basser's is a B-spline approximation, and the step is fixed.
    """
    model = tensor_table(models.tensors)
    return Tracker(_TRACE, model, {"MaximumAngle": models.settings.max_angle})


@inline
def _advance(table: Array, field: Field, lanes: Lanes) -> None:
    midpoint_step(steer_by_tensor, table, field, lanes)


_TRACE = tracking_loop(start_on_tensor, _advance)
