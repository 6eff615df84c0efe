"""The one training loop: many small networks at once, as batched weights.

A search is settings x seeds x inner folds of one architecture. Alone, each is too small to keep a processor
busy. Stacked, they share every call. Members do not interact: each has its own rows, weights, optimiser
state and stopping time.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from brainbraid.models.blocks import Bools, Floats, Ints, stack_padded
from brainbraid.models.deep.network import Batch, Network, Noise, Targets

FlatWeights = NDArray[np.floating[Any]]

_CPU_BYTES = 2**25  # a larger stack falls out of the cache, and gains nothing
_GPU_SHARE = 0.4  # of the free memory
_MOMENTUM, _SQUARES, _AVERAGING = 0.9, 0.99, 0.9
_STEPS_PER_EPOCH = (5, 20)  # so that patience means much the same in a small cohort and a large one


@dataclass(frozen=True, eq=False)
class Member:
    """One network to train. Members that hold the same `x` object share its copy on the device."""

    x: Floats  # (rows, features)
    present: Bools  # (rows, modalities)
    y: Ints
    train: Ints  # the rows to learn from
    held: Ints  # the rows that decide when to stop
    seed: tuple[int, ...]
    log_prior: Floats  # (classes,), which its logits stand for where the features say nothing
    offset: Floats  # (rows, classes), added to the logits in the loss; see `presence`
    input_noise: float = 0.0
    start: Mapping[str, Floats] = field(default_factory=dict)  # weights that do not start at random
    soft: Floats | None = None  # (rows, classes) probabilities to imitate


@dataclass(frozen=True)
class Schedule:
    """How members are trained."""

    learning_rate: float
    weight_decay: float
    batch_size: int
    max_epochs: int
    patience: int  # epochs without a gain before a member stops
    max_stack: int | None
    precision: str
    device: str
    seed: int


def train(network: Network, members: Sequence[Member], schedule: Schedule) -> list[FlatWeights]:
    """Train each member by AdamW, and return its averaged weights at its best held-out loss."""
    longest = max(len(member.train) for member in members)
    rows = min(schedule.batch_size, longest)
    steps = int(np.clip(math.ceil(longest / rows), *_STEPS_PER_EPOCH))
    n_stacks = math.ceil(len(members) / _stack_limit(network, members, schedule))
    parts = np.array_split(np.arange(len(members)), n_stacks)
    stacks = [[members[i] for i in part.tolist()] for part in parts]

    def run(stack: list[Member]) -> FlatWeights:
        with torch.enable_grad():
            return _train_stack(network, stack, schedule, steps, rows)

    with one_thread() as threads, ThreadPoolExecutor(threads if schedule.device == "cpu" else 1) as pool:
        results = map(run, stacks) if n_stacks == 1 else pool.map(run, stacks)
        return [weights for result in results for weights in result]


@contextmanager
def one_thread() -> Iterator[int]:
    """Give each torch operation one thread, so that rounding cannot depend on how many there are."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield threads
    finally:
        torch.set_num_threads(threads)


def number_patterns(present: Bools) -> Ints:
    """Give rows with the same modalities the same small number."""
    return np.unique(present, axis=0, return_inverse=True)[1].ravel()


def _stack_limit(network: Network, members: Sequence[Member], schedule: Schedule) -> int:
    """How many members fit in one stack."""
    rows = schedule.batch_size + max(len(member.held) for member in members)
    units = sum(math.prod(slot.shape) for name, slot in network.layout.items() if name.endswith(".bias"))
    cells = 8 * network.size + rows * (2 * sum(network.widths) + 4 * units)
    room = _CPU_BYTES if schedule.device == "cpu" else _GPU_SHARE * torch.cuda.mem_get_info()[0]
    fitting = max(1, int(room / (cells * np.dtype(schedule.precision).itemsize)))
    return min(fitting, schedule.max_stack or fitting)


class _Table:
    """The rows of a stack's members, on the device."""

    def __init__(self, members: Sequence[Member], schedule: Schedule) -> None:
        self._device, self._dtype = schedule.device, getattr(torch, schedule.precision)
        sources = {id(member.x): member for member in members}
        starts = dict(zip(sources, np.cumsum([0, *(len(m.x) for m in sources.values())]), strict=False))
        self._start = self.put(np.array([[starts[id(member.x)]] for member in members]))
        self._x = torch.cat([self.put(source.x) for source in sources.values()])
        present = np.concatenate([source.present for source in sources.values()])
        self._present, self._pattern = self.put(present * 1.0), self.put(number_patterns(present))
        self._y = self.put(np.concatenate([source.y for source in sources.values()]))
        self._offset = self.put(stack_padded([member.offset for member in members]))
        self._input_noise = self.put(np.array([[[member.input_noise]] for member in members], np.float64))
        soft = [member.soft for member in members if member.soft is not None]
        self._soft = self.put(stack_padded(soft)) if soft else None

    def put(self, array: NDArray[Any]) -> Tensor:
        dtype = self._dtype if array.dtype.kind == "f" else torch.int64
        return torch.tensor(array, dtype=dtype, device=self._device)

    def batches(
        self, live: Tensor, rows: Tensor, size: int, share: Tensor, noise: Noise | None
    ) -> Iterator[tuple[Batch, Targets]]:
        """The (members, rows) `rows` of the `live` members, `size` at a time."""
        flat, input_noise = rows + self._start[live], self._input_noise[live]
        columns = [flat, self._present[flat], self._pattern[flat], self._y[flat]]
        columns += [own[live[:, None], rows] for own in (self._offset, self._soft) if own is not None]
        for chosen, present, pattern, y, offset, *soft in zip(
            *(c.split(size, 1) for c in columns), strict=True
        ):
            clean = self._x.index_select(0, chosen.flatten()).view(*chosen.shape, -1)
            x = clean if noise is None else torch.addcmul(clean, input_noise, noise.normal(clean))
            yield (
                Batch(x, present, pattern, noise),
                Targets(y, share, offset, soft[0] if soft else None, clean),
            )


def _train_stack(
    network: Network, members: Sequence[Member], schedule: Schedule, steps: int, rows: int
) -> FlatWeights:
    table, noise = _Table(members, schedule), Noise(schedule.seed)
    streams = [np.random.default_rng(member.seed) for member in members]
    weights = table.put(
        np.array([network.initial(r, m.start) for r, m in zip(streams, members, strict=True)])
    )
    best = weights.clone()
    average, momentum, squares = (torch.zeros_like(weights) for _ in range(3))
    held = table.put(stack_padded([member.held for member in members]))
    held_share = table.put(
        stack_padded([np.full(len(member.held), 1 / len(member.held)) for member in members])
    )
    even_share = table.put(np.full((1, rows), 1 / rows))
    lowest, stale = np.full(len(members), np.inf), np.zeros(len(members), int)
    live, step = np.arange(len(members)), 0

    for _ in range(schedule.max_epochs):
        index = table.put(live)
        order = table.put(
            np.array([_shuffle(members[i].train, steps * rows, streams[i]) for i in live.tolist()])
        )
        for batch, targets in table.batches(index, order, rows, even_share, noise):
            leaf = weights.detach().requires_grad_()
            loss = network.loss(network.unpack(leaf), batch, targets)
            (gradient,) = torch.autograd.grad(loss.sum(), leaf)
            step += 1
            momentum.lerp_(gradient, 1 - _MOMENTUM)
            squares.lerp_(gradient.square_().add_(1e-16), 1 - _SQUARES)
            rate = schedule.learning_rate * math.sqrt(1 - _SQUARES**step) / (1 - _MOMENTUM**step)
            weights.mul_(1 - schedule.learning_rate * schedule.weight_decay)
            weights.addcmul_(momentum, torch.rsqrt(squares, out=gradient), value=-rate)
            average.lerp_(weights, (1 - _AVERAGING) / (1 - _AVERAGING**step))

        (held_out,) = table.batches(index, held[index], held.shape[1], held_share[index], None)
        losses = network.loss(network.unpack(average), *held_out).cpu().numpy()
        better = table.put(np.flatnonzero(losses < lowest[live]))
        best[index[better]] = average[better]
        stale[live] = np.where(losses < lowest[live] - 1e-3, 0, stale[live] + 1)
        lowest[live] = np.fmin(lowest[live], losses)
        going = np.flatnonzero(stale[live] < schedule.patience)
        if not len(going):
            break
        if len(going) < len(live):
            live, kept = live[going], table.put(going)
            weights, average, momentum, squares = (a[kept] for a in (weights, average, momentum, squares))
    if not np.isfinite(lowest).all():
        raise ValueError(
            f"Training diverged at learning_rate={schedule.learning_rate:g}. Choose a lower one."
        )
    return best.cpu().numpy()


def _shuffle(rows: Ints, count: int, rng: np.random.Generator) -> Ints:
    """`count` of the rows in random order, repeating none before all were used."""
    passes: Ints = np.concatenate([rng.permutation(rows) for _ in range(math.ceil(count / len(rows)))])
    return passes[:count]
