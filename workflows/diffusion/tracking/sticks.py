"""The posterior of the ball-and-sticks model (Behrens 2007), by Metropolis sampling in many voxels at once.

On one shell the signal is ``S0 ((1 - sum f) exp(-b d) + sum f exp(-b d (g . v)^2))`` plus normal noise.
The priors are flat on S0, on each direction v and on the first fraction, and flat on the logarithms of
d, of the noise and of each further fraction. That last is the relevance prior, under which a stick
shrinks to nothing unless the data need it. S0 and the noise are integrated out.
"""

import math
from typing import NamedTuple

import numpy as np

from brainbraid.workflows.diffusion.compiled import inline, kernel
from brainbraid.workflows.diffusion.tracking.field import random_bits
from brainbraid.workflows.diffusion.tracking.shells import Shell
from brainbraid.workflows.images import Array
from brainbraid.workflows.threads import by_blocks

SAMPLES = 32
MIN_FRACTION = 1e-6
"""Where the relevance prior is cut off, so that it can be normalised."""
DECAY_RANGE = (0.05, 12.0)
"""The bounds on b d."""

_LANES = 128
_BURN_IN = 150
_THINNING = 9
_POOL = 1 << 15

# Rows of a block's state. Stick k has its fraction in row _STICK + 4 k and its direction in the next three.
_DECAY, _MISFIT, _POWER, _STICK = 0, 1, 2, 3
# Rows of its working space.
_PRIOR, _WIDTH, _SHEAR = range(3)
# Rows of the sums over volumes, which are followed by four for each stick.
_BALL, _RESIDUAL, _OVERLAP, _LENGTH, _SCALED = range(5)

f32 = np.float32


class _Block(NamedTuple):
    """One chain in each of ``_LANES`` voxels. Every array has the voxels on its last axis."""

    directions: Array
    attenuation: Array
    references: np.float32
    """The number of unweighted volumes, whose mean is 1."""
    floor: Array
    """Added to the squared misfit, for noise that the residuals do not show."""
    state: Array
    trial: Array
    work: Array
    sums: Array
    """Flat, so that its rows are a constant apart and the compiler can see that they do not overlap."""


class _Deviates(NamedTuple):
    """Tables that a move reads from a random offset, which is cheaper than drawing in every lane."""

    normal: Array
    exponential: Array
    fraction: Array
    """From the relevance prior."""


def sample_sticks(
    shell: Shell, references: int, start: Array, hidden_noise: float, random_seed: int
) -> Array:
    """Draw ``SAMPLES`` sets of sticks in each voxel.

    ``start`` is (voxels, sticks, 4): each stick's first direction and its share of the anisotropic signal.
    ``hidden_noise`` is the standard deviation, in data units, that denoising took out of the residuals.
    Returns (voxels, samples, sticks, 4) int8: the direction and the fraction, times 127.
    """
    rng = np.random.default_rng([random_seed, 3])
    size = _POOL + _LANES
    deviates = _Deviates(
        rng.standard_normal(size, f32),
        rng.standard_exponential(size, f32),
        MIN_FRACTION ** rng.random(size, f32),
    )
    streams = rng.bit_generator.random_raw(len(start))
    directions = np.ascontiguousarray(shell.gradients.bvecs, f32)

    def sample(block: slice) -> Array:
        rows = np.resize(np.arange(block.start, block.stop), _LANES)
        attenuation = np.ascontiguousarray(shell.attenuation[rows].T)
        floor = len(directions) * ((hidden_noise / shell.reference[rows]) ** 2 + 0.002**2)
        state = _first_state(attenuation, start[rows])
        room = state.copy(), np.zeros((3, _LANES), f32), np.zeros((_SCALED + len(state)) * _LANES, f32)
        chains = _Block(directions, attenuation, f32(references), floor.astype(f32), state, *room)
        samples = np.empty((SAMPLES, len(state) - _STICK, _LANES), f32)
        _run(chains, deviates, streams[block.start], samples)
        packed = np.rint(127 * samples).astype(np.int8).transpose(2, 0, 1)
        return packed.reshape(_LANES, SAMPLES, -1, 4)[: block.stop - block.start, ..., [1, 2, 3, 0]]

    return by_blocks(sample, len(start), _LANES)


def _first_state(attenuation: Array, start: Array) -> Array:
    """Fractions from the contrast between directions, and the decay that then gives the mean signal."""
    mean = attenuation.mean(axis=0)
    total = np.clip(3 * attenuation.std(axis=0), 0.02, 0.8)
    decays = np.geomspace(1.1 * DECAY_RANGE[0], 0.9 * DECAY_RANGE[1], 48)[:, None]
    stick = np.exp(-decays * np.linspace(0.025, 0.975, 20) ** 2).mean(axis=1, keepdims=True)
    state = np.zeros((_STICK + 4 * start.shape[1], len(mean)), f32)
    state[_DECAY] = decays[np.abs((1 - total) * np.exp(-decays) + total * stick - mean).argmin(axis=0), 0]
    sticks = state[_STICK:].reshape(-1, 4, len(mean))
    sticks[:, 0] = np.maximum(total * start[..., 3].T, 1e-3)
    sticks[:, 1:] = start[..., :3].transpose(1, 2, 0)
    return state


@inline
def _decayed(x: np.float32) -> np.float32:
    """exp(-16 x) up to 16 x = 12, to 1e-5, in arithmetic that runs on vectors."""
    y = f32(1) + x * (f32(-1) + x * (f32(1 / 2) + x * (f32(-1 / 6) + x * f32(1 / 24))))
    y *= y
    y *= y
    y *= y
    return y * y


@inline
def _log_ratio(a: np.float32, b: np.float32) -> np.float32:
    """log(a / b). The series is too small only for ratios so far from 1 that the verdict is the same."""
    z = (a - b) / (a + b)
    w = z * z
    return z * (f32(2) + w * (f32(2 / 3) + w * (f32(2 / 5) + w * (f32(2 / 7) + w * f32(2 / 9)))))


@inline
def _at(row: int, lane: int) -> np.uint64:
    return np.uint64(row * _LANES + lane)


@inline
def _add_volumes(block: _Block, sticks: int) -> None:
    """Sum over the volumes. Nearly all time goes here; given a constant ``sticks``, it is one vector loop."""
    sums, directions = block.sums, block.directions
    for volume in range(len(directions)):
        gx, gy, gz = directions[volume, 0], directions[volume, 1], directions[volume, 2]
        for lane in range(_LANES):
            predicted = sums[_at(_BALL, lane)]
            for stick in range(sticks):
                row = _SCALED + 4 * stick
                x, y, z = sums[_at(row + 1, lane)], sums[_at(row + 2, lane)], sums[_at(row + 3, lane)]
                along = gx * x + gy * y + gz * z
                predicted += sums[_at(row, lane)] * _decayed(along * along)
            residual = block.attenuation[volume, lane] - predicted
            sums[_at(_RESIDUAL, lane)] += residual * residual
            sums[_at(_OVERLAP, lane)] += residual * predicted
            sums[_at(_LENGTH, lane)] += predicted * predicted


@inline
def _evaluate(block: _Block) -> None:
    """Give the trial its least squared misfit over S0, and the squared length of its prediction."""
    trial, sums, prior = block.trial, block.sums, block.work[_PRIOR]
    decay, sticks = trial[_DECAY], (len(trial) - _STICK) // 4
    ball, residual, overlap, length = sums, sums[_LANES:], sums[2 * _LANES :], sums[3 * _LANES :]
    for lane in range(_LANES):
        ball[lane], residual[lane], overlap[lane], length[lane] = 1, 0, 0, block.references
    for stick in range(sticks):
        own, scaled = trial[_STICK + 4 * stick :], sums[(_SCALED + 4 * stick) * _LANES :]
        for lane in range(_LANES):
            ball[lane] -= own[0, lane]
            scaled[lane] = own[0, lane]
        for axis in range(1, 4):
            for lane in range(_LANES):
                scaled[_at(axis, lane)] = own[axis, lane] * f32(0.25) * np.sqrt(decay[lane])
    for lane in range(_LANES):
        allowed = (
            (ball[lane] >= 0) & (decay[lane] >= f32(DECAY_RANGE[0])) & (decay[lane] <= f32(DECAY_RANGE[1]))
        )
        prior[lane] = prior[lane] if allowed else f32(0)
        ball[lane] *= _decayed(decay[lane] * f32(1 / 16))
    if sticks == 1:
        _add_volumes(block, 1)
    elif sticks == 2:
        _add_volumes(block, 2)
    else:
        _add_volumes(block, 3)
    misfit, power = trial[_MISFIT], trial[_POWER]
    for lane in range(_LANES):
        misfit[lane] = residual[lane] + block.floor[lane] - overlap[lane] * overlap[lane] / length[lane]
        power[lane] = length[lane]


@inline
def _decide(block: _Block, thresholds: Array) -> None:
    """Accept or refuse the trial. The marginal likelihood is ``misfit^(-volumes / 2) power^(-1 / 2)``."""
    state, trial, prior = block.state, block.trial, block.work[_PRIOR]
    exponent = f32(0.5) * f32(len(block.directions))
    for lane in range(_LANES):
        gain = exponent * _log_ratio(state[_MISFIT, lane], trial[_MISFIT, lane])
        odds = np.sqrt(state[_POWER, lane] / trial[_POWER, lane]) * prior[lane]
        # The prior odds can lie far from 1, so their logarithm is taken of a root.
        gain += f32(4) * _log_ratio(np.sqrt(np.sqrt(odds)), f32(1))
        prior[lane] = f32(1) if (prior[lane] > 0) & (gain > -thresholds[lane]) else f32(0)
    for row in range(len(state)):
        kept, tried = state[row], trial[row]
        for lane in range(_LANES):
            value = tried[lane] if prior[lane] > 0 else kept[lane]
            kept[lane] = tried[lane] = value


@inline
def _tune(block: _Block) -> None:
    """Scale the proposals to the noise, and find how d must follow a fraction to keep the mean signal."""
    state, work = block.state, block.work
    for lane in range(_LANES):
        decay, total = state[_DECAY, lane], 0.0
        for row in range(_STICK, len(state), 4):
            total += state[row, lane]
        ball = math.exp(-decay)
        stick = math.sqrt(math.pi / decay) / 2 * math.erf(math.sqrt(decay))
        work[_WIDTH, lane] = math.sqrt(state[_MISFIT, lane]) / len(block.directions)
        slope = (1 - total) * decay * ball + total * (stick - ball) / 2
        work[_SHEAR, lane] = min((stick - ball) / slope, 10.0)


@inline
def _turn(block: _Block, row: int, normal: Array, bits: int, afresh: bool) -> None:
    """Propose a direction: near the present one, the more so the larger the fraction, or anywhere."""
    trial, width = block.trial, block.work[_WIDTH]
    fraction, x, y, z = trial[row], trial[row + 1], trial[row + 2], trial[row + 3]
    dx, dy, dz = normal[bits % _POOL :], normal[(bits >> 15) % _POOL :], normal[(bits >> 30) % _POOL :]
    reach = f32(1e9 if afresh else 4.5)
    for lane in range(_LANES):
        step = reach * width[lane] / (fraction[lane] + f32(1e-3))
        a, b, c = x[lane] + step * dx[lane], y[lane] + step * dy[lane], z[lane] + step * dz[lane]
        scale = f32(1) / np.sqrt(a * a + b * b + c * c)
        x[lane], y[lane], z[lane] = scale * a, scale * b, scale * c


@inline
def _refill(block: _Block, row: int, deviates: _Deviates, bits: int, afresh: bool) -> None:
    """Propose a fraction, near the present one or from its prior, and move log d along with it."""
    fraction, decay, work = block.trial[row], block.trial[_DECAY], block.work
    nudge, jitter = deviates.normal[bits % _POOL :], deviates.normal[(bits >> 15) % _POOL :]
    drawn = deviates.fraction[(bits >> 30) % _POOL :]
    flat = afresh or row == _STICK
    for lane in range(_LANES):
        old, width, shear = fraction[lane], work[_WIDTH, lane], work[_SHEAR, lane]
        new = drawn[lane] if afresh else old + f32(5) * width * nudge[lane]
        change = shear * (new - old) + width * (f32(3) + shear) * jitter[lane]
        # An odd function of the change, like exp(change) in all that the symmetry of the move needs.
        decay[lane] *= change + np.sqrt(f32(1) + change * change)
        fraction[lane] = new
        odds = f32(1) if flat else old / new
        work[_PRIOR, lane] = odds if new >= f32(MIN_FRACTION) else f32(0)


@inline
def _hand_over(block: _Block, row: int, other: int, drawn: Array) -> None:
    """Propose a further stick's fraction from its prior, at another stick's expense.

    The sum of fraction times direction stays, so this merges two sticks that share a fibre, or splits one.
    It shifts the other's vector ``f v``, whose volume element is ``f^2 df dv``.
    """
    t = block.trial
    for lane in range(_LANES):
        old, change = t[other, lane], drawn[lane] - t[row, lane]
        x, y, z = t[row + 1, lane], t[row + 2, lane], t[row + 3, lane]
        a, b, c = old * t[other + 1, lane], old * t[other + 2, lane], old * t[other + 3, lane]
        along = a * x + b * y + c * z
        shift = change if along > 0 else -change
        a, b, c = a - shift * x, b - shift * y, c - shift * z
        new = np.sqrt(a * a + b * b + c * c)
        t[row, lane], t[other, lane] = drawn[lane], new
        t[other + 1, lane], t[other + 2, lane], t[other + 3, lane] = a / new, b / new, c / new
        odds = (old / new) * (old / new) * (f32(1) if other == _STICK else old / new)
        reversible = (change < abs(along)) & (new >= f32(MIN_FRACTION))
        block.work[_PRIOR, lane] = odds if reversible else f32(0)


@kernel
def _run(block: _Block, deviates: _Deviates, stream: np.uint64, samples: Array) -> None:
    state, draws = block.state, 0
    sticks = (len(state) - _STICK) // 4
    state[_MISFIT], state[_POWER] = 1e9, 1
    for sweep in range(_BURN_IN + SAMPLES * _THINNING):
        for move in range(2 * sticks):
            stick, turning = move // 2, move % 2 == 0
            row = _STICK + 4 * stick
            if stick > 0 and sweep < _BURN_IN // 8:
                continue  # or a spare stick would grow to make up for the rough start
            for lane in range(_LANES):
                block.work[_PRIOR, lane] = 1
            draws += 2
            first, second = random_bits(stream, draws), random_bits(stream, draws + 1)
            # On some sweeps a further stick is drawn from its prior, and may appear or vanish at a stroke.
            leap = stick > 0 and not turning and sweep > _BURN_IN // 3
            afresh = leap and sweep % 4 == 3
            if leap and sweep % 4 == 1:
                other = (stick + 1 + second % (sticks - 1)) % sticks
                _hand_over(block, row, _STICK + 4 * other, deviates.fraction[first % _POOL :])
            elif not turning:
                _refill(block, row, deviates, first, afresh)
            if turning or afresh:
                _turn(block, row, deviates.normal, second, afresh)
            _evaluate(block)
            _decide(block, deviates.exponential[(first >> 45) % _POOL :])
        if sweep < _BURN_IN:
            if sweep in (0, _BURN_IN // 8, _BURN_IN // 2):
                _tune(block)
        else:
            sample = samples[(sweep - _BURN_IN) // _THINNING]
            for row in range(len(sample)):
                for lane in range(_LANES):
                    sample[row, lane] = state[_STICK + row, lane]
