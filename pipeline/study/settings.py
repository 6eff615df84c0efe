"""The choices of a study. Light to import."""

from dataclasses import dataclass
from pathlib import Path

from brainbraid.models.registry import MODELS
from brainbraid.pipeline.errors import UsageError


@dataclass(frozen=True)
class StudySettings:
    """What to predict, from what, and how to test it. The fields are the options of ``brainbraid fit``."""

    target: str
    classes: tuple[str, ...] = ()
    confounds: tuple[str, ...] | None = None
    """None stands for the usual ones, and an empty tuple for none."""
    confounds_from: str = "everyone"
    combat: bool = False
    modalities: tuple[str, ...] = ()
    models: tuple[str, ...] = ("auto",)
    """The first is the one that the verdict is about and that ``predict`` uses."""
    folds: int = 5
    inner_folds: int = 5
    repeats: int = 1
    permutations: int = 0
    site: str | None = None
    exclude: Path | None = None
    subsamples: int = 1000
    max_features: int = 200
    genotypes: tuple[Path, ...] = ()
    max_snps: int = 200
    ancestry_components: int = 0
    device: str = "auto"
    random_seed: int = 0

    def __post_init__(self) -> None:
        least = {"folds": 2, "inner_folds": 2, "repeats": 1, "subsamples": 1, "max_features": 1}
        for name, lowest in (
            least | {"max_snps": 1, "ancestry_components": 0, "permutations": 0, "random_seed": 0}
        ).items():
            if getattr(self, name) < lowest:
                raise UsageError(
                    f"--{name.replace('_', '-')} must be {lowest} or more, not {getattr(self, name)}."
                )
        if unknown := [name for name in self.models if name not in MODELS]:
            raise UsageError(f"There is no model {unknown[0]!r}. Choose from: {', '.join(MODELS)}.")
        if len(self.classes) == 1:
            raise UsageError("--classes needs two classes or more.")
