"""The multimodal network: the plain supervised baseline, and the shape of every teacher and student."""

from collections.abc import Sequence
from dataclasses import dataclass

from brainbraid.models.deep.estimator import DeepClassifier
from brainbraid.models.deep.network import (
    Batch,
    Network,
    Output,
    Weights,
    affine,
    branch_layers,
    branches,
    by_branch,
    layer,
    side_by_side,
)


class BranchedNetwork(Network):
    """Two ReLU layers per modality, and a linear layer on their concatenation."""

    def __init__(self, widths: Sequence[int], n_classes: int, width: int) -> None:
        layout = branch_layers(widths, width, width) | layer(
            "output", len(widths) * width, n_classes, gain=0.3
        )
        super().__init__(widths, layout)

    def forward(self, w: Weights, batch: Batch) -> Output:
        joint = side_by_side(branches(w, batch.x, self.widths).relu() * by_branch(batch.present))
        return Output(joint, affine(w, "output", joint))


@dataclass(kw_only=True, eq=False, repr=False)
class MultimodalNetwork(DeepClassifier):
    """One branch per modality, joined by a linear layer and trained on the cross-entropy.

    This is M-DNN of Wang 2020, section 6.1.2. There it sees complete people only; here the branch of a
    missing modality gives zeros, so that everyone is used. The parameters are those of `DeepClassifier`.
    """

    def _network(self, widths: list[int], n_classes: int) -> Network:
        return BranchedNetwork(widths, n_classes, self.width)
