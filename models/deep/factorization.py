"""Collective matrix factorization, deep and shallow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pandas as pd
import torch
from sklearn.utils.extmath import randomized_svd
from sklearn.utils.validation import check_is_fitted
from threadpoolctl import threadpool_limits
from torch import Tensor

from brainbraid.models.base import Grid
from brainbraid.models.blocks import Blocks, Bools, Floats
from brainbraid.models.deep.estimator import (
    DeepClassifier,
    Ensemble,
    State,
    Task,
    is_amount,
    is_count,
    run,
    train_ensembles,
)
from brainbraid.models.deep.network import Batch, Network, Output, Slot, Weights, affine, layer
from brainbraid.models.deep.span import Bases
from brainbraid.models.folds import Training

# Shifted and scaled to pass through 0 with slope 1, so that the SVD start is nearly a factorization
# under each of them, and a loading can be negative.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda z: z,
    "sigmoid": lambda z: 2 * (z / 2).tanh(),  # 4 sigmoid(z) - 2
    "square": lambda z: torch.addcmul(z, z, z, value=0.25),  # (1 + z / 2)^2 - 1
}
# Loadings per unit of weight: they take smaller steps than the classifier, which starts from nothing.
_LOADING = 0.15


class FactorNetwork(Network):
    """Decoders of the modalities, people's factors as their ridge solution, and a classifier on those."""

    def __init__(
        self,
        widths: Sequence[int],
        n_classes: int,
        *,
        sizes: Sequence[int],
        activation: str,
        alphas: Sequence[float],
        ridge: float,
        reconstruction: float,
        hidden: int,
    ) -> None:
        layout = layer("output", sizes[-1], n_classes, gain=0.0)
        if hidden:
            layout |= layer("hidden", sizes[-1], hidden, gain=2.0) | {"curve": Slot((hidden, n_classes), 0.0)}
        for m, width in enumerate(widths):
            for level, (below, above) in enumerate(pairwise([width, *sizes])):
                layout[f"decoder{m}.{level}"] = Slot((above, below), 0.0)
        super().__init__(widths, layout)
        self.depth, self.activation = len(sizes), ACTIVATIONS[activation]
        self.precisions = [alpha / width for alpha, width in zip(alphas, widths, strict=True)]
        self.ridge, self.reconstruction = ridge, reconstruction

    def loadings(self, w: Weights, modality: int) -> Tensor:
        """g(V) of Eq. 4.4: (members, components, features)."""
        loadings = _LOADING * w[f"decoder{modality}.0"]
        for level in range(1, self.depth):
            loadings = self.activation(_LOADING * w[f"decoder{modality}.{level}"] @ loadings)
        return loadings if self.depth > 1 else self.activation(loadings)

    def factors(self, w: Weights, batch: Batch) -> tuple[Tensor, Tensor]:
        """The u that minimises sum_i alpha_i |x_i - u g(V_i)|^2 + ridge |u|^2, and by how much."""
        grams, moments = [], []
        for m, (block, precision) in enumerate(
            zip(batch.x.split(self.widths, 2), self.precisions, strict=True)
        ):
            loadings = self.loadings(w, m)
            grams.append(precision * (loadings @ loadings.mT))
            moments.append(precision * (block @ loadings.mT))
        moment = (torch.stack(moments, dim=3) * batch.present[:, :, None]).sum(dim=3)

        # One inverse serves all of a member's rows that have the same modalities.
        members, rows, size = moment.shape
        owner = torch.arange(members, device=moment.device).repeat_interleave(rows)
        kinds, kind = (batch.pattern.flatten() * members + owner).unique(return_inverse=True)
        present = batch.present.new_zeros(len(kinds), len(self.widths))
        present[kind] = batch.present.flatten(0, 1)
        gram = (torch.stack(grams, dim=1).index_select(0, kinds % members) * present[..., None, None]).sum(
            dim=1
        )
        inverse = torch.linalg.inv_ex(gram + self.ridge * torch.eye(size).to(gram)).inverse
        if len(kinds) == members:
            factors = moment @ inverse.index_select(0, kind[::rows])
        else:
            factors = (
                (inverse.index_select(0, kind) * moment.flatten(0, 1)[:, None]).sum(dim=2).view_as(moment)
            )
        return factors, (factors * moment).sum(dim=2)

    def forward(self, w: Weights, batch: Batch) -> Output:
        factors, explained = self.factors(w, batch)
        logits = affine(w, "output", factors)
        if "hidden" in w:
            logits = torch.baddbmm(logits, self.activation(affine(w, "hidden", factors)), w["curve"])
        return Output(factors, logits, -self.reconstruction * explained)


@dataclass(kw_only=True, eq=False, repr=False)
class CollectiveFactorization(DeepClassifier):
    """Factors of people that all modalities share, learned together with a classifier on them.

    Minimises  loss(h(U), y) + sum_i alpha_i |X_i - U g_i(V_i)|^2 + ridge |U|^2  over the blocks that each
    person has, where g_i(V_i) = f(W_k f(... f(W_1 V_i))), from a layer-wise SVD (Wang 2020, section 4.1,
    Eq. 4.3). With `layers=()` it is the shallow form, X_i = U f(V_i).

    Departures. The paper cannot score a new person. Here a row of U is always the ridge solution on that
    person's own blocks, in training too, and the label acts on the decoders through that solution; so the
    classifier is trained on the kind of row that it will meet. Squared errors are means over a modality's
    features, so that width alone does not decide. Activations pass through 0 with slope 1. And as U is
    linear in a person's features whatever f is, h has a hidden layer with the same f beside its linear
    part: that is what lets the model follow a non-linear link to the label.

    Parameters
    ----------
    n_components : int
        The columns of U.
    layers : tuple of int
        The rows of V_i, W_1 and so on, up to but without the last layer.
    activation : "linear", "sigmoid" or "square"
        f.
    alpha : dict, optional
        A weight for any of the modalities, by name; 1 for the others.
    ridge : float
        Bounds the scale of U.
    reconstruction : float
        The weight of the factorization against the classification loss.
    width : int
        Hidden units of h. There are none with the linear activation.

    The others are those of `DeepClassifier`. Nothing is searched.
    """

    n_components: int = 24
    layers: tuple[int, ...] = (48,)
    activation: str = "square"
    alpha: dict[str, float] | None = None
    ridge: float = 0.05
    reconstruction: float = 3.0
    input_noise: float | None = 0.3
    patience: int = 8

    def default_grid(self) -> Grid:
        return super().default_grid() if self.input_noise is None else {"input_noise": [self.input_noise]}

    def association(self, first: str, second: str) -> pd.DataFrame:
        """How closely each feature of one modality goes with each of another, from -1 to 1.

        This is the cosine between their columns of g(V) (Eq. 4.4), averaged over the ensemble. It is taken
        in the basis where U is white, as it would otherwise change with an arbitrary mixing of the factors.
        """
        check_is_fitted(self)
        columns = self.encoder_.columns_
        if unknown := [name for name in (first, second) if name not in columns]:
            raise ValueError(f"The model has no modality {unknown[0]!r}. It has {list(columns)}.")
        network = self._fitted_network(self.state_)
        w = network.unpack(torch.tensor(self.state_["weights"], dtype=torch.float64))
        variances, axes = torch.linalg.eigh(torch.tensor(self.factor_moments_))
        root = (axes * variances.clamp(min=0).sqrt()[:, None]).mT
        left, right = (
            torch.nn.functional.normalize(root @ network.loadings(w, list(columns).index(name)), dim=1)
            for name in (first, second)
        )
        cosines = left.flatten(0, 1).T @ right.flatten(0, 1) / len(root)
        return pd.DataFrame(cosines.numpy(), index=columns[first], columns=columns[second])

    def _network(self, widths: list[int], n_classes: int, modalities: Sequence[str] = ()) -> FactorNetwork:
        return FactorNetwork(
            widths,
            n_classes,
            sizes=[*self.layers, self.n_components],
            activation=self.activation,
            alphas=self._alphas(modalities),
            ridge=self.ridge,
            reconstruction=self.reconstruction,
            hidden=0 if self.activation == "linear" else self.width,
        )

    def _fitted_network(self, state: State) -> FactorNetwork:
        return self._network(state["widths"], state["n_classes"], state["modalities"])

    def _alphas(self, modalities: Sequence[str]) -> list[float]:
        return [(self.alpha or {}).get(name, 1.0) for name in modalities]

    def _bases(self, blocks: Blocks) -> Bases:
        return [None] * len(blocks.widths)  # each feature needs loadings of its own

    def _members(self, data: Training, bases: Bases) -> Ensemble:
        sizes = [*self.layers, self.n_components]
        start = svd_start(data.blocks, self._alphas(data.blocks.modalities), sizes)
        return [replace(member, start={**member.start, **start}) for member in super()._members(data, bases)]

    def _train(self, ensembles: list[Ensemble], task: Task) -> list[State]:
        network = self._network(task.widths, task.n_classes, task.modalities)
        return [{"weights": weights} for weights in train_ensembles(network, ensembles, task.schedule)]

    def _forward(self, state: State, x: Tensor, present: Bools) -> Output:
        return run(self._fitted_network(state), state["weights"], x, present)

    def _fit(self, data: Training) -> None:
        if unknown := sorted((self.alpha or {}).keys() - data.blocks.modalities):
            raise ValueError(f"alpha names {unknown}, but the modalities are {data.blocks.modalities}.")
        super()._fit(data)
        factors = torch.cat([output.joint for _, output in self._outputs(self.state_, data.blocks)], dim=1)
        self.factor_moments_ = (factors.mT @ factors / len(data.y)).numpy()

    def _check_settings(self) -> None:
        super()._check_settings()
        self._require_counts("n_components")
        self._require("layers", lambda v: isinstance(v, Sequence) and all(map(is_count, v)), "layer sizes")
        self._require("activation", lambda v: v in ACTIVATIONS, f"one of {', '.join(ACTIVATIONS)}")
        self._require(
            "alpha",
            lambda v: v is None or (isinstance(v, Mapping) and all(map(is_amount, v.values()))),
            "None, or a dict from modalities to weights from 0",
        )
        self._require("ridge", lambda v: is_amount(v) and v > 0, "a number above 0")
        self._require("reconstruction", is_amount, "a number from 0")


def svd_start(blocks: Blocks, alphas: Sequence[float], sizes: Sequence[int]) -> dict[str, Floats]:
    """Decoder weights by successive SVDs: of each modality, of its scores, then of all the scores."""
    start, scores = {}, []
    with threadpool_limits(1, "blas"):
        for m, block in enumerate(blocks.values):
            for level, size in enumerate(sizes[:-1]):
                axes = _principal_axes(block, size)
                start[f"decoder{m}.{level}"], block = axes / _LOADING, block @ axes.T
            scores.append(block)
        weighted = [s * np.sqrt(a / d) for s, a, d in zip(scores, alphas, blocks.widths, strict=True)]
        joined = np.hstack(weighted)
        factors = joined @ _principal_axes(joined, sizes[-1]).T
        factors /= np.maximum(factors.std(axis=0), 1e-6)
        for m, block in enumerate(scores):
            loadings = factors.T @ block / blocks.present[:, m].sum()
            # Share the scale between the layers, so that Adam's steps suit them all.
            balance = np.sqrt(blocks.widths[m] / sizes[0]) if len(sizes) > 1 else 1.0
            start[f"decoder{m}.{len(sizes) - 1}"] = loadings / (_LOADING * balance)
            start[f"decoder{m}.0"] *= balance
    return start


def _principal_axes(matrix: Floats, count: int) -> Floats:
    """(count, columns) right singular vectors, with zeros beyond the rank."""
    _, values, vectors = randomized_svd(matrix, min(count, *matrix.shape), n_iter=3, random_state=0)
    axes = np.zeros((count, matrix.shape[1]))
    axes[: len(vectors)] = vectors * (values > 1e-8 * values[0])[:, None]
    return axes
