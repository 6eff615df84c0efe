"""The names of the estimators and models. Importing this module loads none of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from math import inf
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from brainbraid.models.base import FusionClassifier

# Class name -> its module in brainbraid.models. These are exported, and only these are saved and loaded.
ESTIMATORS = {
    "AutoFusion": "auto",
    "DualRidge": "dual_ridge",
    "BlockEncoder": "blocks",
    "ConfoundRegression": "confounds",
    "StabilitySelection": "stability",
    "Ridge": "linear",
    "Lasso": "linear",
    "LateFusion": "late",
    "NetworkMean": "networks",
    "DiscriminativeFusion": "dfuse",
    "BiLevelSelection": "bilevel",
    "IncompleteMultiSource": "imsf",
    "AlphaBeta": "alpha_beta",
    "LatentSpaceEnsemble": "latent",
    "SupportVectorMachine": "margins",
    "MultipleKernelLearning": "margins",
    "CanonicalCorrelation": "cca",
    "KernelCanonicalCorrelation": "cca",
    "CollectiveFactorization": "deep.factorization",
    "InformationBottleneck": "deep.bottleneck",
    "TeacherStudent": "deep.distillation",
    "MultimodalNetwork": "deep.mdnn",
    "TeacherFeatures": "deep.teacher_features",
    "DeepCCA": "deep.autoencoders",
    "StackedAutoencoder": "deep.autoencoders",
}


@dataclass(frozen=True)
class Model:
    """What a name in ``--models`` stands for."""

    estimator: str  # a key of ESTIMATORS
    summary: str
    settings: Mapping[str, Any] = field(default_factory=dict)


MODELS: dict[str, Model] = {
    "auto": Model("AutoFusion", "an ensemble of per-modality and fusion models, weighed on inner folds"),
    "ridge": Model("Ridge", "ridge logistic regression on all features"),
    "lasso": Model("Lasso", "sparse logistic regression on all features"),
    "late": Model("LateFusion", "the mean logit of one ridge model per modality"),
    "network-mean": Model("NetworkMean", "sparse logistic regression on the mean network"),
    "dfuse": Model("DiscriminativeFusion", "sparse logistic regression on a learned mix of networks"),
    "bilevel": Model("BiLevelSelection", "selects modalities, and features within them"),
    "sparse-group-lasso": Model("BiLevelSelection", "the convex form of bilevel", {"convex": True}),
    "group-lasso": Model("BiLevelSelection", "selects whole modalities", {"p": 2, "q": 2}),
    "group-max": Model("BiLevelSelection", "selects whole modalities, evenly weighted", {"p": inf, "q": 1}),
    "imsf": Model("IncompleteMultiSource", "one sparse model per pattern of modalities, on shared features"),
    "alpha-beta": Model("AlphaBeta", "one sparse model per modality, mixed anew for each pattern"),
    "latent-ensemble": Model("LatentSpaceEnsemble", "classifiers on a sparse latent space of all modalities"),
    "latent-single": Model("LatentSpaceEnsemble", "the same with one classifier", {"n_classifiers": 1}),
    "svm": Model("SupportVectorMachine", "a linear support vector machine on all features"),
    "mkl": Model("MultipleKernelLearning", "a support vector machine on a learned mix of modalities"),
    "cca": Model("CanonicalCorrelation", "ridge on what the modalities have in common"),
    "kcca": Model("KernelCanonicalCorrelation", "the same with a Gaussian kernel"),
    "cdmf": Model("CollectiveFactorization", "deep factors of people that all modalities share"),
    "cmf": Model(
        "CollectiveFactorization", "the shallow, linear cdmf", {"layers": (), "activation": "linear"}
    ),
    "deep-ib": Model("InformationBottleneck", "codes that keep only what bears on the label"),
    "distill": Model("TeacherStudent", "a student of teachers who also saw the incomplete people"),
    "mdnn": Model("MultimodalNetwork", "a neural network with one branch per modality"),
    "teacher-features": Model("TeacherFeatures", "a network on the features of one teacher per modality"),
    "dcca": Model("DeepCCA", "logistic regression on deep canonical correlates"),
    "dccae": Model("DeepCCA", "dcca whose codes also reconstruct", {"reconstruction": 1.0}),
    "sae": Model("StackedAutoencoder", "logistic regression on the code of an autoencoder"),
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
