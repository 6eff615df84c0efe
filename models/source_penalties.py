"""The convex penalties on weights that come in sources, by name.

Each entry takes a batch and gives the function from a strength to the penalty. The factors in the number
of features make a source of noise equally likely to enter whatever its width.
"""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from brainbraid.models.proximal.batch import Batch
from brainbraid.models.proximal.penalties import L1, GroupL2, GroupMax, Penalty, SparseGroup

PenaltyAt = Callable[[Tensor], Penalty]


def lasso(batch: Batch) -> Callable[[Tensor], L1]:
    return L1


def group(batch: Batch) -> Callable[[Tensor], GroupL2]:
    roots = batch.per_set(np.maximum(batch.sizes, 1)).sqrt()
    return lambda strength: GroupL2(strength * roots, batch.members)


def group_max(batch: Batch) -> Callable[[Tensor], GroupMax]:
    sizes = batch.per_set(np.maximum(batch.sizes, 1))
    return lambda strength: GroupMax(strength * sizes, batch.widths)


def sparse_group(batch: Batch) -> Callable[[Tensor], SparseGroup]:
    group_at = group(batch)
    return lambda strength: SparseGroup(L1(strength / 2), group_at(strength / 2))


SOURCE_PENALTIES: dict[str, Callable[[Batch], PenaltyAt]] = {
    "lasso": lasso,
    "group": group,
    "max": group_max,
    "sparse-group": sparse_group,
}
