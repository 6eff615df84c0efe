"""Tensorlines: the eigenvector blended with tensor deflection."""

from brainbraid.workflows.diffusion.tracking.compiled import inline
from brainbraid.workflows.diffusion.tracking.field import (
    NOWHERE,
    Field,
    Vector,
    added,
    applied,
    dot,
    is_nowhere,
    moved,
    scaled,
    unit,
)
from brainbraid.workflows.diffusion.tracking.local import LocalModels
from brainbraid.workflows.diffusion.tracking.loop import Tracker, tracking_loop
from brainbraid.workflows.diffusion.tracking.tensors import (
    TensorModel,
    principal_axis,
    start_on_tensor,
    tensor_at,
)

DEFLECTION = 0.5
"""g: the weight of the deflected direction against the incoming one."""


def prepare(models: LocalModels) -> Tracker:
    """Step along ``f e + (1 - f) ((1 - g) v + g D v / |D v|)`` (Weinstein 1999, Lazar 2003).

    v is the incoming direction, D the interpolated tensor and e its principal eigenvector. Lazar leaves
    the weights to the user. Our f is the tensor's linearity, so a line holds its course where the tensor
    is flat and its eigenvector arbitrary.
    """
    model = models.tensors.components, models.tensors.principal
    return Tracker(_TRACE, model, {"MaximumAngle": models.settings.max_angle, "Deflection": DEFLECTION})


@inline
def _advance(
    model: TensorModel, field: Field, position: Vector, heading: Vector, chance: int
) -> tuple[Vector, Vector]:
    tensor = tensor_at(model, field, position)
    axis, linearity = principal_axis(tensor, heading, field.min_fa)
    carried = added(scaled(heading, 1 - DEFLECTION), DEFLECTION, unit(applied(tensor, heading)))
    direction = unit(added(scaled(axis, linearity), 1 - linearity, carried))
    if is_nowhere(axis) or dot(direction, heading) < field.min_cosine:
        return position, NOWHERE
    return moved(field, position, field.step, direction), direction


_TRACE = tracking_loop(start_on_tensor, _advance)
