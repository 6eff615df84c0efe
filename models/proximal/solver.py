"""Accelerated proximal gradient descent (Beck and Teboulle 2009) on a batch of problems."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from brainbraid.models.proximal.designs import Affine, Design, Narrowable, Parts
from brainbraid.models.proximal.losses import Logistic, Loss
from brainbraid.models.proximal.penalties import L1, TINY, Free, Held, Penalty
from brainbraid.models.proximal.quadratic import Quadratic

# An L1 problem with more features than this is solved on a working set.
WIDE = 400
# A linear problem with more rows than this, and twice as many as features, is solved on their Gram matrix.
TALL = 3000
# Settings x outputs that share one matrix product. More leaves less to gain from warm starts, and solves
# weak penalties, the slowest, that a search would have stopped short of.
STAGE = 2
# A step size grows by at most this factor each iteration.
GROWTH = 1.1


@dataclass(frozen=True)
class Problem:
    """Minimise loss(design(parts)) + the sum of each part's penalty. Penalised parts come first."""

    design: Design
    loss: Loss | Quadratic
    penalties: Sequence[Penalty]
    # Each part's relative curvature. It may vary within a part only where the penalty is elementwise.
    curvature: Parts | None = None

    def gradient(self, parts: Parts) -> Parts:
        scores, pullback = self.design.forward(parts)
        return pullback(self.loss.gradient(scores))

    def penalty(self, parts: Parts) -> Tensor | float:
        return sum(penalty.value(part) for penalty, part in zip(self.penalties, parts, strict=True))


@dataclass(frozen=True)
class Stopping:
    """Stop once the largest entry of the proximal gradient is `tol` times that of the loss's gradient.

    For the lasso this says that no optimality condition fails by more than `tol` times the penalty.
    """

    tol: float
    max_iter: int


@dataclass(frozen=True)
class Solution:
    parts: Parts
    history: Tensor  # (sets, settings, iterations + 1): the objective, or another measure of progress


def solve(problem: Problem, start: Parts, stopping: Stopping) -> Solution:
    """Solve every member from a feasible start, and warn if some have not converged."""
    design, penalty = problem.design, problem.penalties[0]
    if isinstance(design, Narrowable) and isinstance(penalty, L1) and start[0].shape[3] > WIDE:
        return _solve_on_working_set(problem, design, penalty, start, stopping)
    return _solve_whole(problem, start, stopping)


def follow_path(
    problem_at: Callable[[Tensor], Problem], start: Parts, strengths: Tensor, stopping: Stopping
) -> Iterator[tuple[Tensor, Solution]]:
    """Solve falling (sets, settings, 1, 1) strengths a stage at a time, each from the end of the one before.

    Yields each stage's strengths with its solution.
    """
    for stage in strengths.split(max(1, STAGE // start[0].shape[2]), dim=1):
        spread = [part.expand(-1, stage.shape[1], -1, -1) for part in start]
        solution = solve(problem_at(stage), spread, stopping)
        yield stage, solution
        start = [part[:, -1:] for part in solution.parts]


def follow_bilinear_path(
    problem_at: Callable[[Tensor], Problem], start: Parts, strengths: Tensor, stopping: Stopping
) -> Iterator[Solution]:
    """`follow_path` for a problem that is convex once its last part is held where it starts.

    Each stage solves that convex problem, then lets go. Only convex solutions serve as warm starts, so a
    setting's local optimum is the one that a fit of that setting alone finds.
    """

    def held_at(strength: Tensor) -> Problem:
        problem = problem_at(strength)
        return replace(problem, penalties=[*problem.penalties[:-1], Held(start[-1])])

    for strength, held in follow_path(held_at, start, strengths, stopping):
        # In a product, each factor's curvature grows with the size of the other.
        first, last = (held.parts[index].square().sum((2, 3), keepdim=True) for index in (0, -1))
        curvature = [torch.ones_like(first)] * (len(start) - 1) + [(0.3 * first / last).clamp_min(0.1)]
        free = solve(replace(problem_at(strength), curvature=curvature), held.parts, stopping)
        yield Solution(free.parts, torch.cat([held.history, free.history[..., 1:]], 2))


def critical_strength(problem_at: Callable[[Tensor], Problem], null: Parts) -> Tensor:
    """The least strength, (sets, 1, 1, 1), at which the model without features, `null`, is optimal.

    That is where a penalty's operator first maps the gradient to zero; bisection finds it for any penalty.
    """
    one = null[0].new_ones(len(null[0]), 1, 1, 1)
    gradient = problem_at(one).gradient(null)[0]
    log_strength, width = 5 * one, 16.0
    for _ in range(24):
        penalty = problem_at(log_strength.exp()).penalties[0]
        moves = penalty.prox(gradient, one).abs().amax((2, 3), keepdim=True)
        log_strength = log_strength + torch.where(moves > 0, width * one, -width * one)
        width /= 2
    return (log_strength + 2 * width).exp().clamp_min(1e-8)


def warn_unconverged(running: Tensor, iterations: int) -> None:
    warnings.warn(
        f"{int(running.sum())} of {running.numel()} fits had not converged after {iterations} iterations. "
        "Raise max_iter, tol or the penalty.",
        ConvergenceWarning,
        stacklevel=3,
    )


def _solve_whole(problem: Problem, start: Parts, stopping: Stopping) -> Solution:
    design = problem.design
    if isinstance(design, Affine) and problem.curvature is None:
        _, n_rows, n_features = design.features.shape
        if n_rows > max(TALL, 2 * n_features):
            return _solve_on_gram(problem, design, start, stopping)
    return _descend(problem, start, stopping)


@torch.inference_mode()
def _descend(problem: Problem, start: Parts, stopping: Stopping) -> Solution:
    """Each member has its own step size, momentum and stopping time.

    There is no inner line search, for which the whole batch would wait: a member whose step proves too
    long stays put for one iteration and tries a shorter one. A step that would raise the objective is
    refused and the momentum dropped, so the method is monotone, on non-convex designs too.
    """
    design, loss = problem.design, problem.loss
    # Scores of a linear design are extrapolated along with the parts, which saves a matrix product.
    linear = design.linear or isinstance(problem.penalties[-1], Held)
    shapes = [part.shape[2:] for part in start]
    sizes = [shape.numel() for shape in shapes]
    penalised = sum(n for n, p in zip(sizes, problem.penalties, strict=True) if not isinstance(p, Free))

    def pack(parts: Parts) -> Tensor:
        return torch.cat([part.flatten(2) for part in parts], 2)

    def unpack(flat: Tensor) -> list[Tensor]:
        return [part.unflatten(2, shape) for part, shape in zip(flat.split(sizes, 2), shapes, strict=True)]

    x = ahead = pack(start)
    scores, pullback = design.forward(start)
    scores_ahead = scores
    objective = loss.value(scores) + problem.penalty(start)
    history = [objective]
    step, streak = torch.ones_like(objective), torch.zeros_like(objective)
    running = torch.ones_like(objective, dtype=torch.bool)
    curvature = problem.curvature or []
    metric = pack(list(map(Tensor.expand_as, curvature, start))) if curvature else None

    for _ in range(stopping.max_iter):
        if not linear:
            scores_ahead, pullback = design.forward(unpack(ahead))
        gradient = pack(pullback(loss.gradient(scores_ahead)))
        steps = step[..., None] if metric is None else step[..., None] / metric
        part_steps = [step[..., None, None] / own for own in curvature] or [steps[..., None]] * len(start)
        moved = unpack(torch.addcmul(ahead, steps, gradient, value=-1))
        parts = [p.prox(v, s) for p, v, s in zip(problem.penalties, moved, part_steps, strict=True)]
        trial, trial_scores = pack(parts), design.forward(parts)[0]
        trial_loss = loss.value(trial_scores)
        trial_objective = trial_loss + problem.penalty(parts)

        # The curvature met along the step, over the curvature that the step size assumes.
        move = trial - ahead
        mapped = move / steps
        excess = trial_loss - loss.value(scores_ahead) - (gradient * move).sum(2) - 1e-14
        strain = 2 * excess / (mapped * move).sum(2).clamp_min(TINY)
        fits = running & (strain <= 1)
        accepted = fits & (trial_objective <= objective)
        scale = gradient[..., :penalised].abs().amax(2).clamp_min(1e-4)
        settled = mapped.abs().amax(2) <= stopping.tol * scale
        running = running & ~(fits & settled)
        step = (step * (0.8 / strain.nan_to_num(10).clamp(0.8 / GROWTH, 8)).where(running, 1)).clamp_max(1e6)

        streak = torch.where(fits, (streak + 1) * accepted, streak)
        momentum = (streak - 1).relu() / (streak + 2)
        x, ahead = _advance(x, ahead, trial, accepted, fits, momentum)
        if linear:
            scores, scores_ahead = _advance(scores, scores_ahead, trial_scores, accepted, fits, momentum)
        objective = torch.where(accepted, trial_objective, objective)
        history.append(objective)
        if not running.any():
            break
    else:
        warn_unconverged(running, stopping.max_iter)
    return Solution(unpack(x), torch.stack(history, 2))


def _advance(
    current: Tensor, ahead: Tensor, trial: Tensor, accepted: Tensor, fits: Tensor, momentum: Tensor
) -> tuple[Tensor, Tensor]:
    """The next iterate, and the point beyond it where the next gradient is taken."""
    shape = (*accepted.shape, *[1] * (current.ndim - 2))
    accepted, fits, momentum = accepted.view(shape), fits.view(shape), momentum.view(shape)
    following = torch.where(accepted, trial, current)
    return following, torch.where(fits, torch.lerp(following, current, -momentum), ahead)


def _solve_on_gram(problem: Problem, design: Affine, start: Parts, stopping: Stopping) -> Solution:
    """A proximal Newton method, with a multiple of the features' Gram matrix for the Hessian.

    The many steps that correlated features call for are then taken without the rows, which are read once a
    round. The multiple is the curvature met in the last round (Barzilai and Borwein 1988). A member is done
    once the quadratic's gradient proves right at its optimum. Where classes are nearly separable a few rows
    have all the curvature, and the error fails to halve each round: plain descent then takes over.
    """
    loss, n_rows = problem.loss, design.features.shape[1]
    relative = isinstance(loss, Logistic) and start[0].shape[2] > 1

    def evaluate(parts: Parts) -> tuple[Tensor, Tensor, Tensor]:
        scores, pullback = design.forward(parts)
        slope = torch.cat(list(pullback(loss.gradient(scores))), 3)
        return loss.value(scores) + problem.penalty(parts), slope, scores

    def dot(first: Tensor, second: Tensor) -> Tensor:
        return (first * second).sum((2, 3), keepdim=True).clamp_min(TINY)

    x, (objective, slope, scores) = torch.cat(list(start), 3), evaluate(start)
    # The first multiple is that of a small step in the scores, down the residuals.
    residual = loss.gradient(scores)
    nudge = 0.01 * n_rows * residual
    scale = n_rows * dot(nudge, residual - loss.gradient(scores - nudge)) / dot(nudge, nudge)
    history, running = [objective], torch.ones_like(objective, dtype=torch.bool)
    tol, allowed = max(0.3, stopping.tol / 2), torch.inf
    while running.any():
        model = Quadratic(design.gram, x, slope, scale.clamp(1e-6, 2), relative)
        inner = Problem(model, model, problem.penalties)
        parts = _descend(inner, x.tensor_split([-1], 3), replace(stopping, tol=tol)).parts
        (trial_objective, trial_slope, _), stepped = evaluate(parts), model.forward(parts)[0]
        size = trial_slope[..., :-1].abs().amax((2, 3)).clamp_min(1e-4)
        error = (trial_slope - model.gradient(stepped)).abs().amax((2, 3)) / size
        accepted = running & (trial_objective <= objective)
        running = running & (error + tol > stopping.tol)

        move, bent = stepped.chunk(2, 3)
        taken, met = accepted[..., None, None], dot(move, trial_slope - slope) / dot(move, bent)
        scale = torch.where(taken, met, met.maximum(2 * model.scale))
        x, slope = torch.where(taken, torch.cat(list(parts), 3), x), torch.where(taken, trial_slope, slope)
        objective = torch.where(accepted, trial_objective, objective)
        history.append(objective)
        worst = float((error * running).max())
        if not worst <= allowed:
            rest = _descend(problem, x.tensor_split([-1], 3), stopping)
            return Solution(rest.parts, torch.cat([torch.stack(history, 2), rest.history[..., 1:]], 2))
        tol, allowed = max(min(tol, worst) / 4, stopping.tol / 2), min(allowed / 2, 4 * worst)
    return Solution(x.tensor_split([-1], 3), torch.stack(history, 2))


def _solve_on_working_set(
    problem: Problem, design: Narrowable, penalty: L1, start: Parts, stopping: Stopping
) -> Solution:
    """Solve on the features in use and those that most want in, until no other one does."""
    parts = list(start)
    histories: list[Tensor] = []
    n_features = parts[0].shape[3]
    strength = penalty.strength.expand_as(parts[0])
    tried = torch.zeros_like(parts[0][:, 0, 0], dtype=torch.bool)
    while True:
        urge = (problem.gradient(parts)[0].abs() / strength).amax((1, 2))
        if histories and not ((urge > 1 + stopping.tol) & ~tried).any():
            return Solution(parts, torch.cat(histories, 2))
        used = (parts[0] != 0).flatten(1, 2).any(1)
        # The allowance grows each round, so at worst the set ends up holding every feature.
        size = min(n_features, int(used.sum(1).max()) * 5 // 4 + 64 * (1 + len(histories)))
        columns = urge.masked_fill(used, torch.inf).topk(size).indices.sort().values
        tried = torch.zeros_like(tried).scatter_(1, columns, True)
        where = columns[:, None, None].expand(*parts[0].shape[:3], -1)
        penalties = [L1(strength.gather(3, where)), *problem.penalties[1:]]
        narrow = replace(problem, design=design.keep(columns), penalties=penalties)
        solution = _solve_whole(narrow, [parts[0].gather(3, where), *parts[1:]], stopping)
        parts = [torch.zeros_like(parts[0]).scatter_(3, where, solution.parts[0]), *solution.parts[1:]]
        histories.append(solution.history)
