"""Supports of the logistic lasso along a path of penalties, for many subsamples of one matrix at once.

Each problem minimises  sum_i [log(1 + exp(eta_i)) - y_i eta_i] + penalty * |w|_1,  eta = X w + b,  over its
own rows of X. One matrix product gives the full gradient of every problem. Each then runs a proximal Newton
method on its small working set, and moves to its next penalty once no optimality condition fails.
"""

import warnings
from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning

Floats = NDArray[np.float32]
Integers = NDArray[np.int32]

TOLERANCE = 2e-3  # of the optimality conditions, as a share of the penalty
_SCREEN = 0.86  # a feature is worked on if its gradient may reach this share of the penalty
# Over-relaxed coordinate steps need far fewer sweeps; any value below 2 converges.
_RELAXATION = np.float32(1.35)
_LANES = 32  # rows are padded to whole vector registers
_MAX_ROUNDS, _MAX_NEWTON_STEPS, _MAX_SWEEPS = 50, 50, 200

_kernel = njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
_ZERO = np.float32(0)


class _Paths(NamedTuple):
    """Where each problem stands. The last column of the weights is the intercept."""

    step: Integers  # of the penalty being solved; -1 at the start
    largest: Floats  # the smallest penalty that selects nothing
    weights: Floats
    earlier_weights: Floats  # at the penalty before
    earlier_gradient: Floats  # likewise, as a share of that penalty
    residuals: Floats  # y - p, and zero outside the problem's rows


@_kernel
def _dot(a: Floats, b: Floats) -> np.float32:
    total = _ZERO
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@_kernel
def _evaluate(x: Floats, w: Floats, y: Floats, penalty: float, residual: Floats, curvature: Floats) -> float:
    """Return the objective at `w`, and fill in each row's residual and curvature."""
    eta = np.zeros(x.shape[1], np.float32)
    objective = -penalty * abs(w[-1])
    for j in range(len(w)):
        weight = w[j]
        if weight != 0:
            objective += penalty * abs(weight)
            for i in range(len(eta)):
                eta[i] += weight * x[j, i]
    product = 1.0  # one logarithm serves hundreds of rows
    for i in range(len(y)):
        margin = eta[i] if y[i] > 0 else -eta[i]
        odds = np.exp(-abs(margin))
        miss = (odds if margin > 0 else np.float32(1)) / (np.float32(1) + odds)
        residual[i] = miss if y[i] > 0 else -miss
        curvature[i] = max(miss * (np.float32(1) - miss), np.float32(1e-7))
        objective -= min(margin, _ZERO)
        product *= 1.0 + odds
        if product > 1e200:
            objective += np.log(product)
            product = 1.0
    return float(objective + np.log(product))


@_kernel
def _solve(x: Floats, w: Floats, y: Floats, penalty: np.float32, residual: Floats) -> None:
    """Proximal Newton on the features `x` (one to a row; the last is the intercept), updating `w`."""
    count, width = x.shape
    curvature = np.zeros(width, np.float32)
    diagonal = np.empty(count, np.float32)
    start = np.empty(count, np.float32)
    moving = np.empty(count, np.int32)
    objective = _evaluate(x, w, y, penalty, residual, curvature)
    for _ in range(_MAX_NEWTON_STEPS):
        worst, n_moving = _ZERO, 0
        for j in range(count):
            start[j] = w[j]
            gradient = _dot(x[j], residual)
            bound = penalty if j < count - 1 else _ZERO
            gap = abs(gradient) - bound if w[j] == 0 else abs(gradient - (bound if w[j] > 0 else -bound))
            if w[j] != 0 or gap >= 0:
                worst = max(worst, gap)
                moving[n_moving] = j
                n_moving += 1
        if worst < 0.8 * TOLERANCE * penalty:
            return
        for k in range(n_moving):
            j, total = moving[k], np.float32(1e-12)
            for i in range(width):
                total += curvature[i] * x[j, i] * x[j, i]
            diagonal[k] = total

        for _ in range(_MAX_SWEEPS):
            change = _ZERO
            for k in range(n_moving):
                j = moving[k]
                rate = _RELAXATION / diagonal[k]
                shrink = penalty * rate if j < count - 1 else _ZERO
                free = w[j] + rate * _dot(x[j], residual)
                new = free - min(max(free, -shrink), shrink)
                if abs(free) <= shrink:
                    new = _ZERO
                delta = new - w[j]
                if delta != 0:
                    w[j] = new
                    change = max(change, abs(delta) * diagonal[k])
                    for i in range(width):
                        residual[i] -= delta * curvature[i] * x[j, i]
            if change < max(0.15 * worst, 0.7 * TOLERANCE * penalty):
                break

        ceiling = objective * (1 + 1e-6)
        for _ in range(30):
            objective = _evaluate(x, w, y, penalty, residual, curvature)
            if objective <= ceiling:
                break
            for j in range(count):
                w[j] = np.float32(0.5) * (w[j] + start[j])


@_kernel
def _count_above(values: Floats, limit: np.float32) -> int:
    count = np.int32(0)
    for j in range(len(values)):
        count = np.int32(count + (abs(values[j]) > limit))
    return int(count)


@_kernel
def _advance(
    columns: Floats,
    members: NDArray[np.bool_],
    positive: NDArray[np.bool_],
    ratios: Floats,
    most: int,
    live: NDArray[np.intp],
    gradients: Floats,
    paths: _Paths,
    found: Integers,
) -> int:
    """Take each live problem one round on. Supports that are final go to `found`; return how many."""
    n_features, n_rows = columns.shape
    flags = np.zeros((n_features + 7) // 8 * 8, np.uint8)
    words = flags.view(np.uint64)
    working = np.empty(n_features + 1, np.uint32)
    rows = np.empty(n_rows, np.uint32)
    n_found = 0
    for slot in range(len(live)):
        problem = live[slot]
        gradient, step = gradients[slot], paths.step[problem]
        weights, earlier_weights = paths.weights[problem], paths.earlier_weights[problem]
        earlier = paths.earlier_gradient[problem]
        if step < 0:
            for j in range(n_features):
                paths.largest[problem] = max(paths.largest[problem], abs(gradient[j]))
            if paths.largest[problem] < 1e-4:  # one class, or only constant features
                paths.step[problem] = len(ratios)
                continue
        ratio = ratios[step] if step >= 0 else np.float32(1)
        penalty = ratio * paths.largest[problem]
        solved = _count_above(gradient, np.float32(penalty * (1 + TOLERANCE))) == 0

        # A solved problem extrapolates its gradient and weights to the next penalty.
        reach, inverse = _ZERO, np.float32(1) / penalty
        if solved:
            following = ratios[min(step + 1, len(ratios) - 1)]
            if step < 0:
                reach = ratio / following - np.float32(1)
            else:
                before = ratios[step - 1] if step > 0 else np.float32(1)
                reach = min(np.log(ratio / following) / np.log(before / ratio), np.float32(2))
            for j in range(n_features):
                now = gradient[j] * inverse
                flags[j] = max(abs(now), abs(now + reach * (now - earlier[j]))) > np.float32(_SCREEN)
                earlier[j] = now
        else:
            for j in range(n_features):
                flags[j] = abs(gradient[j]) * inverse > np.float32(_SCREEN)
        count = 0
        for word in range(len(words)):
            if words[word]:
                for j in range(8 * word, 8 * word + 8):
                    working[count] = j
                    count += flags[j]

        if solved:
            first = n_found
            for k in range(count if step >= 0 else 0):
                if abs(gradient[working[k]]) >= penalty * (1 - TOLERANCE):
                    found[n_found, 0], found[n_found, 1], found[n_found, 2] = problem, step, working[k]
                    n_found += 1
            paths.step[problem] = step + 1 if n_found - first <= most else len(ratios)
            if paths.step[problem] == len(ratios):
                continue
            penalty = ratios[step + 1] * paths.largest[problem]

        size = 0
        for i in range(n_rows):
            rows[size] = i
            size += members[problem, i]
        y = np.empty(size, np.float32)
        x = np.zeros((count + 1, (size + _LANES - 1) // _LANES * _LANES), np.float32)
        for i in range(size):
            y[i], x[count, i] = positive[problem, rows[i]], 1
        for k in range(count):
            column = columns[working[k]]
            for i in range(size):
                x[k, i] = column[rows[i]]
        working[count] = n_features
        w = np.empty(count + 1, np.float32)
        for k in range(count + 1):
            w[k] = weight = weights[working[k]]
            if solved:
                guess = weight + reach * (weight - earlier_weights[working[k]])
                w[k] = guess if guess * weight > 0 else 0
                earlier_weights[working[k]] = weight
        residual = np.zeros(x.shape[1], np.float32)
        _solve(x, w, y, penalty, residual)
        for k in range(count + 1):
            weights[working[k]] = w[k]
        for i in range(size):
            paths.residuals[problem, rows[i]] = residual[i]
    return n_found


def lasso_supports(
    columns: Floats,
    members: NDArray[np.bool_],
    positive: NDArray[np.bool_],
    ratios: Floats,
    most: int | None = None,
) -> Integers:
    """Return a row (problem, step, feature) for each feature that a problem selects at a step of the path.

    `columns` is (features, rows), standardised. `members` and `positive` are (problems, rows): the rows
    that each problem uses, and their class. `ratios`, strictly falling and below 1, are the penalties as
    fractions of the smallest that selects nothing in that problem. A path ends at the first step that selects
    more than `most` features.

    A feature counts as selected when its gradient reaches the penalty. This is the support wherever the
    solution is unique, and it holds every copy of a duplicated feature, not just the first.
    """
    n_problems, n_features = len(members), len(columns)
    share = (members & positive).sum(axis=1, keepdims=True) / members.sum(axis=1, keepdims=True)
    weights = np.zeros((n_problems, n_features + 1), np.float32)
    earlier_weights = np.zeros(weights.shape, np.float32)
    bounded = share.clip(1e-6, 1 - 1e-6)
    weights[:, -1:] = earlier_weights[:, -1:] = np.log(bounded / (1 - bounded))
    paths = _Paths(
        step=np.full(n_problems, -1, np.int32),
        largest=np.zeros(n_problems, np.float32),
        weights=weights,
        earlier_weights=earlier_weights,
        earlier_gradient=np.zeros((n_problems, n_features), np.float32),
        residuals=(members * (positive - share)).astype(np.float32),
    )
    gradients = np.empty((n_problems, n_features), np.float32)
    found = np.empty((n_problems * n_features, 3), np.int32)
    supports = [found[:0]]
    for _ in range(_MAX_ROUNDS * len(ratios)):
        live = np.flatnonzero(paths.step < len(ratios))
        if not len(live):
            break
        np.matmul(paths.residuals[live], columns.T, out=gradients[: len(live)])
        n_found = _advance(
            columns, members, positive, ratios, most or n_features, live, gradients, paths, found
        )
        supports.append(found[:n_found].copy())
    if unfinished := np.count_nonzero(paths.step < len(ratios)):
        warnings.warn(
            f"{unfinished} of {n_problems} subsamples did not converge down to a penalty ratio of "
            f"{ratios[-1]:g} and select nothing there. Raise the smallest of lambda_ratios.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return np.concatenate(supports)
