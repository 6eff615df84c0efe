"""The names of the estimators and models. Importing this module loads none of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from math import inf
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from brainbraid.models.base import FusionClassifier


@dataclass(frozen=True)
class Model:
    """What a name in ``--models`` stands for."""

    path: str  # of its class, under brainbraid.models
    summary: str
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def estimator(self) -> str:
        """The name of its class."""
        return self.path.rpartition(".")[2]


MODELS: dict[str, Model] = {
    "auto": Model("auto.AutoFusion", "an ensemble of per-modality and fusion models, weighed on inner folds"),
    "ridge": Model("linear.Ridge", "ridge logistic regression on all features"),
    "lasso": Model("linear.Lasso", "sparse logistic regression on all features"),
    "late": Model("late.LateFusion", "the mean logit of one ridge model per modality"),
    "network-mean": Model("networks.NetworkMean", "sparse logistic regression on the mean network"),
    "dfuse": Model("dfuse.DiscriminativeFusion", "sparse logistic regression on a learned mix of networks"),
    "bilevel": Model("bilevel.BiLevelSelection", "selects modalities, and features within them"),
    "sparse-group-lasso": Model("bilevel.BiLevelSelection", "the convex form of bilevel", {"convex": True}),
    "group-lasso": Model("bilevel.BiLevelSelection", "selects whole modalities", {"p": 2, "q": 2}),
    "group-max": Model(
        "bilevel.BiLevelSelection", "selects whole modalities, evenly weighted", {"p": inf, "q": 1}
    ),
    "imsf": Model(
        "imsf.IncompleteMultiSource", "one sparse model per pattern of modalities, on shared features"
    ),
    "alpha-beta": Model("alpha_beta.AlphaBeta", "one sparse model per modality, mixed anew for each pattern"),
    "latent-ensemble": Model(
        "latent.LatentSpaceEnsemble", "classifiers on a sparse latent space of all modalities"
    ),
    "latent-single": Model(
        "latent.LatentSpaceEnsemble", "the same with one classifier", {"n_classifiers": 1}
    ),
    "svm": Model("margins.SupportVectorMachine", "a linear support vector machine on all features"),
    "mkl": Model("margins.MultipleKernelLearning", "a support vector machine on a learned mix of modalities"),
    "cca": Model("cca.CanonicalCorrelation", "ridge on what the modalities have in common"),
    "kcca": Model("cca.KernelCanonicalCorrelation", "the same with a Gaussian kernel"),
    "cdmf": Model(
        "deep.factorization.CollectiveFactorization", "deep factors of people that all modalities share"
    ),
    "cmf": Model(
        "deep.factorization.CollectiveFactorization",
        "the shallow, linear cdmf",
        {"layers": (), "activation": "linear"},
    ),
    "deep-ib": Model("deep.bottleneck.InformationBottleneck", "codes that keep only what bears on the label"),
    "distill": Model(
        "deep.distillation.TeacherStudent", "a student of teachers who also saw the incomplete people"
    ),
    "mdnn": Model("deep.mdnn.MultimodalNetwork", "a neural network with one branch per modality"),
    "teacher-features": Model(
        "deep.teacher_features.TeacherFeatures", "a network on the features of one teacher per modality"
    ),
    "dcca": Model("deep.autoencoders.DeepCCA", "logistic regression on deep canonical correlates"),
    "dccae": Model("deep.autoencoders.DeepCCA", "dcca whose codes also reconstruct", {"reconstruction": 1.0}),
    "sae": Model("deep.autoencoders.StackedAutoencoder", "logistic regression on the code of an autoencoder"),
}
_PARTS = (
    "blocks.BlockEncoder",
    "confounds.ConfoundRegression",
    "dual_ridge.DualRidge",
    "stability.StabilitySelection",
)
# Class name -> its module in brainbraid.models. These are exported, and only these are saved and loaded.
ESTIMATORS = {
    name: module
    for module, _, name in (path.rpartition(".") for path in (*_PARTS, *(m.path for m in MODELS.values())))
}


def estimator_class(name: str) -> Any:
    """Import the class that ESTIMATORS lists under this name."""
    return getattr(import_module(f"brainbraid.models.{ESTIMATORS[name]}"), name)


def make_model(name: str, *, device: str = "auto", random_state: int | None = 0) -> "FusionClassifier":
    """Build the unfitted model that has this command-line name."""
    if name not in MODELS:
        raise ValueError(f"There is no model named {name!r}. Choose from: {', '.join(MODELS)}.")
    entry = MODELS[name]
    model: FusionClassifier = estimator_class(entry.estimator)(
        **entry.settings, device=device, random_state=random_state
    )
    return model
