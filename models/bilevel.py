"""Selection of whole sources and of features within them."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from math import inf

import torch
from torch import Tensor

from brainbraid.models.penalised import CalibratedPenalised, Fits, linear_states, sparse_path
from brainbraid.models.proximal.batch import Batch
from brainbraid.models.proximal.designs import Affine
from brainbraid.models.proximal.losses import Logistic
from brainbraid.models.proximal.penalties import L1, Free
from brainbraid.models.proximal.solver import Problem, Solution, Stopping, solve, warn_unconverged
from brainbraid.models.source_penalties import SOURCE_PENALTIES

CASES = {(1, inf): "lasso", (2, 2): "group", (inf, 1): "max", (1, 2): "sparse-group"}
MAX_REWEIGHTINGS = 200


@dataclass(eq=False, repr=False)
class BiLevelSelection(CalibratedPenalised):
    """Bi-level multi-source learning (Ye, "Multi-Source Visual Analytics").

    Source s has weights gamma_s * alpha_s, with a p-norm penalty on alpha and a q-norm penalty on gamma.
    Eliminating gamma leaves mean log loss plus lambda times, summed over sources of d features:

    ========  ===============================  ===========================================
    (p, q)    penalty                          selects
    ========  ===============================  ===========================================
    (1, inf)  ``|w_s|_1``                      features: the lasso
    (2, 2)    ``sqrt(d) |w_s|_2``              sources: the group lasso
    (inf, 1)  ``d |w_s|_inf``                  sources
    (1, 2)    ``|w_s|_1 ^ (2/3)``              both; not convex, and solved by reweighting
    ========  ===============================  ===========================================

    With `convex`, (1, 2) is instead the sparse group lasso: half the first penalty plus half the second.
    Without, it starts from the lasso, and `penalty` is a fraction of the lasso's largest.

    Departures: the log loss replaces the squared one, to give probabilities; the factors of d put noise
    sources of any width on a par; and a missing source stands at its training mean. Scores are calibrated
    on held-out people. That undoes the shrinkage of a strong penalty, which a search would otherwise avoid
    by choosing one too weak to drop a source of noise.
    """

    _: KW_ONLY
    p: float = 1
    q: float = 2
    convex: bool = False

    def _check_settings(self) -> None:
        super()._check_settings()
        if (self.p, self.q) not in CASES:
            raise ValueError(f"(p, q) must be one of {list(CASES)}; found {(self.p, self.q)}.")

    def _path(self, batch: Batch, penalties: Sequence[float], stopping: Stopping) -> Fits:
        reweight = (self.p, self.q) == (1, 2) and not self.convex
        penalty_at = SOURCE_PENALTIES["lasso" if reweight else CASES[self.p, self.q]](batch)
        for strength, solution in sparse_path(batch, penalty_at, penalties, stopping):
            yield from linear_states(
                batch, _reweight(batch, strength, solution, stopping) if reweight else solution
            )


def _reweight(batch: Batch, strength: Tensor, solution: Solution, stopping: Stopping) -> Solution:
    """Replace the concave penalty by its tangent, a weighted lasso, until that no longer changes.

    The tangent lies above the penalty and touches it, so no round raises the objective.
    """
    design, loss = Affine(batch.features), Logistic(*batch.labels)
    history: list[Tensor] = []
    slopes = torch.zeros_like(strength)
    for _ in range(MAX_REWEIGHTINGS):
        norms = solution.parts[0].abs().sum(2, keepdim=True) @ batch.members
        penalty = (strength * norms ** (2 / 3)).sum((2, 3))
        history.append(loss.value(design.forward(solution.parts)[0]) + penalty)
        previous, slopes = slopes, 2 / 3 * norms.clamp_min(1e-36) ** (-1 / 3)
        moving = ((slopes - previous).abs() > stopping.tol * slopes).any(3)
        if not moving.any():
            break
        tangent = Problem(design, loss, [L1((strength * slopes) @ batch.members.T), Free()])
        solution = solve(tangent, solution.parts, stopping)
    else:
        warn_unconverged(moving, MAX_REWEIGHTINGS)
    return Solution(solution.parts, torch.stack(history, 2))
