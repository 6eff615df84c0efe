"""The baseline that uses teachers as feature extractors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from brainbraid.models.blocks import Bools
from brainbraid.models.deep.estimator import Ensemble, State, Task
from brainbraid.models.deep.mdnn import BranchedNetwork
from brainbraid.models.deep.network import Network
from brainbraid.models.deep.teachers import run_subset, train_teachers
from brainbraid.models.deep.two_stage import Head, TwoStageClassifier


@dataclass(kw_only=True, eq=False, repr=False)
class TeacherFeatures(TwoStageClassifier):
    """A network on the last hidden layers of one teacher per modality: T-DNN of Wang 2020, section 6.2.

    Each teacher is trained on everyone who has its modality. The paper fits the second network to complete
    people only; here a missing modality's units stand at their mean, and everyone is used. The parameters
    are those of `DeepClassifier`.
    """

    def _network(self, widths: list[int], n_classes: int) -> Network:
        return Head(widths, n_classes, self.width)

    def _train_encoders(self, ensembles: list[Ensemble], task: Task) -> list[State]:
        by_modality = [
            train_teachers(BranchedNetwork([width], task.n_classes, self.width), (modality,), ensembles, task)
            for modality, width in enumerate(task.widths)
        ]
        return [{"teachers": [t.weights for t in teachers]} for teachers in zip(*by_modality, strict=True)]

    def _encode(self, state: State, x: Tensor, present: Bools) -> Tensor:
        features = []
        for modality, (width, weights) in enumerate(zip(state["widths"], state["teachers"], strict=True)):
            network = BranchedNetwork([width], state["n_classes"], self.width)
            features.append(run_subset(network, weights, x, present, state["widths"], (modality,)).joint)
        return torch.cat(features, dim=2)
