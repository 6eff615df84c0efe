"""Tensorlines: the eigenvector blended with tensor deflection."""

from brainbraid.workflows.diffusion.compiled import inline
from brainbraid.workflows.diffusion.tracking.field import (
    NOWHERE,
    Field,
    added,
    applied,
    is_nowhere,
    scaled,
    unit,
)
from brainbraid.workflows.diffusion.tracking.lanes import DIRECTION, HEADING, POSITION, Lanes, get, put
from brainbraid.workflows.diffusion.tracking.local import LocalModels
from brainbraid.workflows.diffusion.tracking.loop import Tracker, euler_step, tracking_loop
from brainbraid.workflows.diffusion.tracking.tensors import (
    principal_axis,
    read_tensors,
    start_on_tensor,
    tensor_in,
    tensor_table,
)
from brainbraid.workflows.images import Array

DEFLECTION = 0.5
"""g: the weight of the deflected direction against the incoming one."""


def prepare(models: LocalModels) -> Tracker:
    """Step along ``f e + (1 - f) ((1 - g) v + g D v / |D v|)`` (Weinstein 1999, Lazar 2003).

    v is the incoming direction, D the interpolated tensor and e its principal eigenvector. Lazar leaves
    the weights to the user. Our f is the tensor's linearity, so a line holds its course where the tensor
    is flat and its eigenvector arbitrary.
    """
    model = tensor_table(models.tensors)
    return Tracker(_TRACE, model, {"MaximumAngle": models.settings.max_angle, "Deflection": DEFLECTION})


@inline
def _advance(table: Array, field: Field, lanes: Lanes) -> None:
    read_tensors(table, field, lanes, POSITION)
    for lane in range(lanes.busy):
        tensor, heading = tensor_in(lanes, lane), get(lanes, HEADING, lane)
        axis, linearity = principal_axis(tensor, heading, field.min_fa)
        carried = added(scaled(heading, 1 - DEFLECTION), DEFLECTION, unit(applied(tensor, heading)))
        direction = unit(added(scaled(axis, linearity), 1 - linearity, carried))
        put(lanes, DIRECTION, lane, NOWHERE if is_nowhere(axis) else direction)
    euler_step(field, lanes, field.min_cosine)


_TRACE = tracking_loop(start_on_tensor, _advance)
