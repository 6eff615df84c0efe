"""The choices of ``brainbraid submit``. Light to import."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ClusterSettings:
    """How to ask Slurm. The fields are options of the command; None stands for an estimate or default."""

    partition: str | None = None
    account: str | None = None
    sbatch: tuple[str, ...] = ()
    study_sbatch: tuple[str, ...] = ()
    nprocs: int = 1
    """Cores for each task of the participant level, whose ``mem`` (GB) and ``time`` follow."""
    mem: float | None = None
    time: str | None = None
    max_running: int = 200
    people_per_task: int = 1
    max_array_size: int | None = None
    study_tasks: int = 1
    gpu: bool = False
    container: Path | None = None
    dry_run: bool = False
