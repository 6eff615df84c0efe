"""Baselines that first learn features, and then a classifier on them."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from brainbraid.models.blocks import Bools
from brainbraid.models.deep.estimator import DeepClassifier, Ensemble, State, Task, run, train_ensembles
from brainbraid.models.deep.network import Batch, Network, Output, Weights, affine, layer


class Head(Network):
    """A linear classifier, behind one ReLU layer unless `hidden` is None."""

    def __init__(self, widths: Sequence[int], n_classes: int, hidden: int | None) -> None:
        layout = layer("hidden", sum(widths), hidden, gain=0.3) if hidden else {}
        super().__init__(widths, layout | layer("output", hidden or sum(widths), n_classes, gain=0.1))

    def forward(self, w: Weights, batch: Batch) -> Output:
        joint = affine(w, "hidden", batch.x).relu() if "hidden" in w else batch.x
        return Output(joint, affine(w, "output", joint))


@dataclass(kw_only=True, eq=False, repr=False)
class TwoStageClassifier(DeepClassifier):
    """Each member learns its own features, standardises them and fits a `Head`, on the same people.

    `input_noise` applies to the head, so a search trains the first stage once per fold.
    """

    _encoder_noise: ClassVar[float] = 0.3

    @abstractmethod
    def _train_encoders(self, ensembles: list[Ensemble], task: Task) -> list[State]: ...

    @abstractmethod
    def _encode(self, state: State, x: Tensor, present: Bools) -> Tensor:
        """(members, rows, units) features, by default as many for each modality."""

    def _known(self, present: Bools, units: int) -> Bools:
        """(rows, units): the features that a row has. The others stand at their mean."""
        return np.repeat(present, units // present.shape[1], axis=1)

    def _network(self, widths: list[int], n_classes: int) -> Network:
        return Head(widths, n_classes, None)

    def _train(self, ensembles: list[Ensemble], task: Task) -> list[State]:
        distinct = {id(e[0].x): [replace(m, input_noise=self._encoder_noise) for m in e] for e in ensembles}
        encoders = dict(zip(distinct, self._train_encoders(list(distinct.values()), task), strict=True))
        features = {}
        for key, state in encoders.items():
            state |= {"widths": task.widths, "n_classes": task.n_classes}
            first = distinct[key][0]
            codes = self._encode(state, torch.from_numpy(first.x), first.present).numpy()
            known = self._known(first.present, codes.shape[2])
            spread = codes.std(axis=1, keepdims=True, where=known)
            # A unit that hardly ever fires must not be blown up to the size of the others.
            floor = 0.5 * spread.mean(axis=2, keepdims=True) + 1e-6
            state |= {
                "mean": codes.mean(axis=1, keepdims=True, where=known),
                "scale": np.maximum(spread, floor),
            }
            features[key] = list(known * (codes - state["mean"]) / state["scale"])
        on_features = [
            [replace(member, x=x) for member, x in zip(ensemble, features[id(ensemble[0].x)], strict=True)]
            for ensemble in ensembles
        ]
        head = self._network([on_features[0][0].x.shape[1]], task.n_classes)
        heads = train_ensembles(
            head, on_features, replace(task.schedule, learning_rate=2 * self.learning_rate)
        )
        return [encoders[id(e[0].x)] | {"head": weights} for e, weights in zip(ensembles, heads, strict=True)]

    def _forward(self, state: State, x: Tensor, present: Bools) -> Output:
        codes = (self._encode(state, x, present) - torch.tensor(state["mean"])) / torch.tensor(state["scale"])
        codes = codes * torch.from_numpy(self._known(present, codes.shape[2]))
        return run(self._network([codes.shape[2]], state["n_classes"]), state["head"], codes, present)
