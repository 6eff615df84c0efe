"""What the deep classifiers share: ensembles, the stacked search, representations and feature ranking."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from brainbraid.models.base import ClassWeight, Grid, Settings
from brainbraid.models.blocks import Blocks, Bools, Floats, as_frame, has_names
from brainbraid.models.calibration import CalibratedClassifier
from brainbraid.models.deep.network import Batch, Network, Output
from brainbraid.models.deep.presence import presence_offsets, with_reduced_copies
from brainbraid.models.deep.span import Bases, learn_bases, reduce, reduced_widths
from brainbraid.models.deep.stack import FlatWeights, Member, Schedule, number_patterns, one_thread, train
from brainbraid.models.folds import Fold, Training, deal_people

Ensemble = list[Member]  # one training set at one setting; each member holds out different people
State = dict[str, Any]  # what a trained ensemble predicts from, as arrays and plain values

_HELD_OUT = 5  # a member holds out one person in this many
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Task:
    """What the ensembles of one stack have in common."""

    modalities: list[str]
    widths: list[int]
    n_classes: int
    schedule: Schedule


@dataclass(kw_only=True, eq=False, repr=False)
class DeepClassifier(TransformerMixin, CalibratedClassifier, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Base of the deep classifiers. A subclass writes `_network`, and for several stages `_train` too.

    A fit is an ensemble. Each member holds out a different fifth of the people to decide when to stop, so
    that everyone is learned from, and the members' logits are averaged.

    Parameters
    ----------
    width : int
        Units in each hidden layer.
    input_noise : float or None
        Standard deviation of the noise added to the standardised features in training. For a linear model
        this amounts to a ridge penalty. None chooses it by cross-validation.
    calibration : sequence of float or None
        A gain and an offset per class for the logits. Any search learns it from the held-out people; a fit
        without a search leaves the logits as they are.
    n_members : int
        Networks in the ensemble.
    learning_rate, weight_decay, batch_size : float, float, int
        Of AdamW.
    max_epochs, patience : int
        A member stops after `max_epochs`, or after `patience` epochs without a held-out gain. An epoch is a
        pass over the rows, but at least 5 batches and at most 20.
    max_stack : int or None
        The most networks trained at once; by default as many as fit the memory.
    precision : "float32" or "float64"
        Of training. Predictions are always made in float64 on the CPU.
    """

    width: int = 32
    input_noise: float | None = None
    calibration: Sequence[float] | None = None
    n_members: int = 5
    learning_rate: float = 0.01
    weight_decay: float = 0.1
    batch_size: int = 64
    max_epochs: int = 60
    patience: int = 4
    max_stack: int | None = None
    precision: str = "float32"
    class_weight: ClassWeight = None
    device: str = "auto"
    random_state: int | None = 0

    @abstractmethod
    def _network(self, widths: list[int], n_classes: int) -> Network: ...

    def _train(self, ensembles: list[Ensemble], task: Task) -> list[State]:
        network = self._network(task.widths, task.n_classes)
        return [{"weights": weights} for weights in train_ensembles(network, ensembles, task.schedule)]

    def _forward(self, state: State, x: Tensor, present: Bools) -> Output:
        """Each member's output for the (rows, features) matrix `x`."""
        return run(self._network(state["widths"], state["n_classes"]), state["weights"], x, present)

    def default_grid(self) -> Grid:
        return {"input_noise": [1.5, 0.7, 0.2]}

    def transform(self, X: Any) -> pd.DataFrame:
        """The joint representation of each row: those of the ensemble's members, side by side."""
        check_is_fitted(self)
        frame = as_frame(X)
        if not has_names(X) and not self.encoder_.named_:
            self._check_width(frame)
        outputs = self._outputs(self.state_, self.encoder_.encode(X))
        joint = torch.cat([output.joint.transpose(0, 1).flatten(1) for _, output in outputs]).numpy()
        return pd.DataFrame(joint, frame.index, [f"joint:{unit}" for unit in range(joint.shape[1])])

    def _tunable(self) -> list[str]:
        # A search for the calibration alone would multiply the cost of a fit by five.
        return list(self.default_grid()) if self.calibration is None else super()._tunable()

    def _calibrate(self, logits: Floats) -> Floats:
        return super()._calibrate(logits) if "calibration" in self.settings_ else logits

    def _fit(self, data: Training) -> None:
        self.state_ = self._train_all([data], [{"input_noise": self.settings_["input_noise"]}])[0][0]

    def _logits(self, blocks: Blocks) -> Floats:
        return self._mean_logits(self.state_, blocks)

    def _grid_logits(self, candidates: Sequence[Settings], folds: Sequence[Fold]) -> list[Floats]:
        states = self._train_all([fold.train for fold in folds], candidates)
        return [
            np.array([self._mean_logits(state, fold.test) for state in per_candidate])
            for fold, per_candidate in zip(folds, states, strict=True)
        ]

    def _importances(self, data: Training) -> Floats:
        """Gradient times input, root mean square: how far a feature moves the logit of the true class."""
        total = torch.zeros(data.blocks.matrix.shape[1], dtype=torch.float64)
        labels = torch.tensor(data.y).split(_ROWS_AT_ONCE)
        with torch.enable_grad():
            for y, (x, output) in zip(labels, self._outputs(self.state_, data.blocks, True), strict=True):
                logits = output.logits.mean(dim=0)
                margin = logits.gather(1, y[:, None]).sum() - logits.mean(dim=1).sum()
                total += (torch.autograd.grad(margin, x)[0] * x.detach()).square().sum(dim=0)
        return total.sqrt().numpy()

    def _mean_logits(self, state: State, blocks: Blocks) -> Floats:
        parts = [output.logits.mean(dim=0).numpy() for _, output in self._outputs(state, blocks)]
        return np.concatenate([np.empty((0, state["n_classes"])), *parts])

    def _outputs(self, state: State, blocks: Blocks, track: bool = False) -> Iterator[tuple[Tensor, Output]]:
        with one_thread():
            for start in range(0, len(blocks), _ROWS_AT_ONCE):
                rows = slice(start, start + _ROWS_AT_ONCE)
                x = torch.tensor(blocks.matrix[rows], requires_grad=track)
                yield x, self._forward(state, reduce(x, blocks.widths, state["bases"]), blocks.present[rows])

    def _train_all(self, sets: Sequence[Training], candidates: Sequence[Settings]) -> list[list[State]]:
        """Train every candidate on every training set. Sets of the same shape share their stacks."""
        with one_thread():
            bases = [self._bases(data.blocks) for data in sets]
            members = [self._members(data, basis) for data, basis in zip(sets, bases, strict=True)]
        tasks = [
            Task(d.blocks.modalities, reduced_widths(d.blocks.widths, basis), d.n_classes, self._schedule(d))
            for d, basis in zip(sets, bases, strict=True)
        ]
        states: list[list[State]] = [[] for _ in sets]
        for task in (task for i, task in enumerate(tasks) if task not in tasks[:i]):
            jobs = [(i, settings) for i in range(len(sets)) if tasks[i] == task for settings in candidates]
            shape = {"modalities": task.modalities, "widths": task.widths, "n_classes": task.n_classes}
            ensembles = [[replace(member, **settings) for member in members[i]] for i, settings in jobs]
            for (i, _), state in zip(jobs, self._train(ensembles, task), strict=True):
                states[i].append(state | shape | {"bases": bases[i]})
        return states

    def _bases(self, blocks: Blocks) -> Bases:
        return learn_bases(blocks)

    def _members(self, data: Training, bases: Bases) -> Ensemble:
        log_prior, data = data.log_prior, with_reduced_copies(data)
        present, everyone = data.blocks.present, np.ones(len(data.y), bool)
        x = reduce(torch.from_numpy(data.blocks.matrix), data.blocks.widths, bases).numpy()
        offset = presence_offsets(present, data.y, everyone, log_prior)
        members, start = [], {"output.bias": log_prior}
        for number in range(self.n_members):
            deal, part = divmod(number, _HELD_OUT)
            held = deal_people(data.y, data.groups, _HELD_OUT, data.seed + deal) == part
            rows = np.flatnonzero(~held), np.flatnonzero(held)
            member = Member(x, present, data.y, *rows, (data.seed, number), log_prior, offset, start=start)
            members.append(restrict(member, everyone))
        return members

    def _schedule(self, data: Training) -> Schedule:
        return Schedule(
            learning_rate=self.learning_rate,
            weight_decay=self.weight_decay,
            batch_size=self.batch_size,
            max_epochs=self.max_epochs,
            patience=self.patience,
            max_stack=self.max_stack,
            precision=self.precision,
            device=data.device,
            seed=data.seed,
        )

    def _check_settings(self) -> None:
        self._require_counts("width", "n_members", "batch_size", "max_epochs", "patience")
        self._require("max_stack", lambda v: v is None or is_count(v), "None, or a whole number from 1")
        self._require("input_noise", lambda v: v is None or is_amount(v), "None, or a number from 0")
        self._require("learning_rate", lambda v: is_amount(v) and v > 0, "a number above 0")
        self._require("weight_decay", is_amount, "a number from 0")
        self._require("precision", lambda v: v in ("float32", "float64"), "'float32' or 'float64'")

    def _require(self, name: str, holds: Callable[[Any], Any], expected: str) -> None:
        if not holds(getattr(self, name)):
            raise ValueError(f"{name} must be {expected}; found {getattr(self, name)!r}.")

    def _require_counts(self, *names: str) -> None:
        for name in names:
            self._require(name, is_count, "a whole number from 1")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = []  # a frame has no one dtype
        return tags


def is_count(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) >= 1


def is_amount(value: Any) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < np.inf


def restrict(member: Member, usable: Bools) -> Member:
    """Keep the usable rows. If that leaves none to learn from or none to hold out, all serve as both."""
    train_rows, held = member.train[usable[member.train]], member.held[usable[member.held]]
    if not len(train_rows) or not len(held):
        train_rows = held = np.flatnonzero(usable)
    return replace(member, train=train_rows, held=held)


def train_ensembles(network: Network, ensembles: Sequence[Ensemble], schedule: Schedule) -> list[FlatWeights]:
    """The (members, size) weights of each ensemble, all trained together."""
    weights = iter(train(network, [member for ensemble in ensembles for member in ensemble], schedule))
    return [np.array([next(weights) for _ in ensemble]) for ensemble in ensembles]


def run(network: Network, weights: FlatWeights, x: Tensor, present: Bools) -> Output:
    """Apply an ensemble to rows that all members share, or to (members, rows, features) of their own."""
    batch = Batch(
        x.expand(len(weights), -1, -1),
        torch.tensor(present, dtype=x.dtype).expand(len(weights), -1, -1),
        torch.tensor(number_patterns(present)).expand(len(weights), -1),
    )
    with one_thread():
        return network.forward(network.unpack(torch.tensor(weights, dtype=x.dtype)), batch)
