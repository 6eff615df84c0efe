"""A study's saved model: the fitted pipelines, and what is needed to apply them to a new cohort."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import pandas as pd
from sklearn.pipeline import Pipeline

from brainbraid.models.persistence import ModelFileError, load_model, save_model
from brainbraid.pipeline.atomic import replacing
from brainbraid.pipeline.errors import DataError, UsageError
from brainbraid.pipeline.formats import read_versioned, write_versioned
from brainbraid.pipeline.recipes import MODEL_DESCRIPTION, model_folder
from brainbraid.pipeline.study.covariates import Covariate
from brainbraid.pipeline.study.design import Design
from brainbraid.pipeline.study.snp_matching import describe_snps
from brainbraid.workflows.cohort.data import Matrices
from brainbraid.workflows.cohort.snps import ChosenSnps


@dataclass(frozen=True)
class SavedStudy:
    """The content of ``study.json``. It names no participant."""

    target: str
    classes: list[str]
    models: list[str]
    modalities: list[str]
    confounds: list[str]
    covariates: list[Covariate]
    roles: dict[str, str]
    recipes: dict[str, dict[str, Any]]
    ranges: dict[str, list[float]]
    """The lowest and highest training value of each feature that selection kept."""
    auc: dict[str, float]
    """Each model's cross-validated AUC."""
    genotypes: dict[str, Any] | None = None
    """The SNPs' places, alleles and frequencies, and the places of more ids, which show the genome build."""

    @classmethod
    def of(cls, design: Design, final: Matrices, auc: dict[str, float]) -> Self:
        values = design.X[final.train.columns.intersection(design.X.columns)].dropna(axis=1, how="all")
        genotyped = design.genotyped
        return cls(
            design.target,
            design.classes,
            list(auc),
            design.present.columns.tolist(),
            [covariate.name for covariate in design.confounds],
            design.covariates,
            design.roles,
            design.recipes,
            pd.DataFrame([values.min(), values.max()]).astype(float).to_dict("list"),
            auc,
            describe_snps(genotyped, ChosenSnps.load(final.snps)) if genotyped and final.snps else None,
        )


def save_study(folder: Path, saved: SavedStudy, pipelines: Mapping[str, Pipeline]) -> None:
    with replacing(folder) as draft:
        draft.mkdir()
        for name, pipeline in pipelines.items():
            save_model(pipeline, draft / name)
        write_versioned(draft / MODEL_DESCRIPTION, "model", asdict(saved))


def load_study(study: Path, model: str | None = None) -> tuple[SavedStudy, str, Pipeline]:
    """Return a study's description, and the name and pipeline of one model: by default its first."""
    folder = model_folder(study)
    content = read_versioned(folder / MODEL_DESCRIPTION, "model")
    try:
        saved = SavedStudy(covariates=[Covariate(**own) for own in content.pop("covariates")], **content)
    except (KeyError, TypeError) as error:
        raise DataError(f"{folder / MODEL_DESCRIPTION} is damaged: {error}.") from None
    name = model or saved.models[0]
    if name not in saved.models:
        raise UsageError(f"{study} has no model {name!r}. It has: {', '.join(saved.models)}.")
    try:
        return saved, name, load_model(folder / name)
    except ModelFileError as error:
        raise DataError(str(error)) from None
