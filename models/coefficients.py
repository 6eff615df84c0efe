"""What the models with a weight per feature have in common."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from brainbraid.models.base import FusionClassifier
from brainbraid.models.blocks import Blocks, Floats
from brainbraid.models.folds import Training
from brainbraid.models.proximal.batch import class_logits


class LinearClassifier(FusionClassifier):
    """A model whose scores are linear in the standardised features.

    Attributes
    ----------
    coef_ : pandas.DataFrame
        The signed weights, under the user's column names and in their order. Two classes have one row, for
        the second class; more have one row each.
    """

    weights_: Floats  # (outputs, features), in the sorted order of `encoder_.columns_`
    intercept_: Floats

    @property
    def coef_(self) -> pd.DataFrame:
        used = [name for names in self.encoder_.columns_.values() for name in names]
        coef = pd.DataFrame(self._column_weights(), columns=used)
        return coef.reindex(columns=self.feature_importances_.index, fill_value=0.0)

    def _column_weights(self) -> Floats:
        return self.weights_

    def _logits(self, blocks: Blocks) -> Floats:
        return class_logits(blocks.matrix @ self.weights_.T + self.intercept_)

    def _importances(self, data: Training) -> Floats:
        importances: Floats = np.linalg.norm(self.weights_, axis=0)
        return importances

    def _modality_importances(self, data: Training, importances: Floats) -> Floats:
        return contributions(data.blocks.values, self.weights_)


def contributions(views: Sequence[Floats], weights: Floats) -> Floats:
    """The size, over all rows, of each (rows, features) view's part in a linear score.

    Unlike a sum of weights, this does not favour a wide block of features that cancel out.
    """
    pieces = np.split(weights, np.cumsum([view.shape[1] for view in views])[:-1], axis=1)
    return np.array([np.linalg.norm(view @ piece.T) for view, piece in zip(views, pieces, strict=True)])
