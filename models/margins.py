"""The large-margin baselines of Zhou et al. (2018): a support vector machine and multiple kernel learning."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from sklearn.svm import SVC

from brainbraid.models.base import Grid
from brainbraid.models.blocks import Blocks, Floats
from brainbraid.models.folds import Training
from brainbraid.models.linear import ridge_path
from brainbraid.models.penalised import (
    CalibratedPenalised,
    Fits,
    State,
    geometric,
    linear_states,
    sparse_path,
)
from brainbraid.models.proximal.batch import Batch, class_logits, output_targets
from brainbraid.models.proximal.losses import RoundedHinge, SquaredHinge
from brainbraid.models.proximal.solver import Stopping
from brainbraid.models.source_penalties import group

MANY_ROWS = 2000


class SupportVectorMachine(CalibratedPenalised):
    """A linear support vector machine on all features: mean hinge loss + penalty * |w|^2 / 2.

    Several classes are fitted one against the rest, and margins are calibrated on held-out people. The
    support vectors are summed into `coef_`, so a saved model holds nobody's data.

    LIBSVM solves it, on the CPU whatever the device, and `max_iter` counts passes over the rows. Its time and
    memory grow with the square of the rows, so from MANY_ROWS, if they are at least twice the features, the
    proximal solver takes over, with the hinge's corner rounded. That ends within about 1% of the optimum.
    """

    def default_grid(self) -> Grid:
        return {"penalty": geometric(100, 0.001, 11)}

    def _path(self, batch: Batch, penalties: Sequence[float], stopping: Stopping) -> Fits:
        if batch.n_rows < max(MANY_ROWS, 2 * sum(batch.widths)):
            return _libsvm_path(batch.trains, penalties, stopping)
        return ridge_path(batch, RoundedHinge(*batch.labels), batch.per_setting(penalties), stopping)

    def _logits(self, blocks: Blocks) -> Floats:
        # Under a strong penalty the intercept jumps between folds, so it is left to the calibration.
        return class_logits(blocks.matrix @ self.weights_.T)


def _libsvm_path(trains: Sequence[Training], penalties: Sequence[float], stopping: Stopping) -> Fits:
    kernels = [train.blocks.matrix @ train.blocks.matrix.T for train in trains]
    for penalty in penalties:
        yield [_fit_svm(*own, penalty, stopping) for own in zip(trains, kernels, strict=True)]


def _fit_svm(train: Training, kernel: Floats, penalty: float, stopping: Stopping) -> State:
    targets = output_targets(train.y, train.n_classes)
    duals, intercepts, iterations = np.zeros_like(targets), 2 * targets[:, 0] - 1, 1
    n_rows = len(kernel)
    svm = SVC(
        C=1 / (penalty * n_rows), kernel="precomputed", tol=stopping.tol, max_iter=stopping.max_iter * n_rows
    )
    for output in np.flatnonzero(np.ptp(targets, axis=1)):
        svm.fit(kernel, targets[output])
        duals[output, svm.support_], intercepts[output] = svm.dual_coef_[0], svm.intercept_[0]
        iterations = max(iterations, int(svm.n_iter_[0]) // n_rows)
    return {"weights_": duals @ train.blocks.matrix, "intercept_": intercepts, "n_iter_": iterations}


class MultipleKernelLearning(CalibratedPenalised):
    """A support vector machine on a learned convex mix of one linear kernel per modality.

    Kernels are scaled to the same trace. Learning their mix is a group lasso (Bach 2008), and is solved in
    that form: mean squared hinge loss + lambda * the sum over modalities of sqrt(features) * |w_m|.
    All classes share one mix, `kernel_weights_`.
    """

    @property
    def kernel_weights_(self) -> pd.Series:
        columns = self.encoder_.columns_
        blocks = np.split(self.weights_, np.cumsum([len(names) for names in columns.values()])[:-1], axis=1)
        norms = pd.Series([np.sqrt(w.shape[1]) * np.linalg.norm(w) for w in blocks], list(columns))
        return norms / (norms.sum() or 1.0)

    def _path(self, batch: Batch, penalties: Sequence[float], stopping: Stopping) -> Fits:
        for _, solution in sparse_path(batch, group(batch), penalties, stopping, SquaredHinge):
            yield from linear_states(batch, solution)
