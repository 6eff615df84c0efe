"""Job scripts, and the one shell script that writes and sends them.

``submit`` runs that script and ``--dry-run`` prints it, so what a user reads is what would happen.
"""

import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from brainbraid.pipeline.cluster.history import FINISHED, job_name
from brainbraid.pipeline.errors import UsageError

_CONTROL = re.compile("[\x00-\x1f\x7f\x85\u2028\u2029]")
_VARIABLES = {
    # What follows SBATCH_ in the variables that bear on an option, where that is not its name.
    "output": "OUTPUT ERROR",
    "array": "ARRAY_INX",
    "time": "TIMELIMIT",
    "mem": "MEM_PER_NODE MEM_PER_CPU MEM_PER_GPU",
    "mem-per-cpu": "MEM_PER_NODE MEM_PER_CPU MEM_PER_GPU",
    "p": "PARTITION",
    "A": "ACCOUNT",
    "q": "QOS",
    "C": "CONSTRAINT",
    **dict.fromkeys(("nodes", "cpus-per-task", "kill-on-invalid-dep"), ""),
}


@dataclass(frozen=True)
class Job:
    name: str
    purpose: str
    command: list[str]
    """Lines of shell words."""
    cores: int
    gigabytes: float
    time: str
    extras: Sequence[str] = ()
    """More options for sbatch. They come last, and so go before ours."""
    tasks: int | None = None
    """The length of the array, if it is one."""
    throttle: int = 1
    people: Sequence[Sequence[str]] = ()
    """The labels of each task."""
    after_any: Sequence[str] = ()
    """Names of jobs of this submission, or numbers of earlier ones."""
    after_ok: Sequence[str] = ()

    @property
    def variable(self) -> str:
        return self.name.replace("-", "_")

    def directives(self, folder: Path) -> list[str]:
        if "\\" in str(folder):
            raise UsageError(
                f"Slurm cannot write logs under {folder}, for the backslash. Choose another OUT."
            )
        log = f"{str(folder).replace('%', '%%')}/{self.name}{'_%a' if self.tasks else ''}.log"
        lines = [_directive(f"--output={shlex.quote(log)}")]
        lines += [f"--array=0-{self.tasks - 1}%{self.throttle}"] if self.tasks else []
        lines += ["--nodes=1", f"--cpus-per-task={self.cores}", f"--time={self.time}"]
        if not any("--mem-per-" in extra for extra in self.extras):  # sbatch refuses both together
            lines.append(f"--mem={math.ceil(self.gigabytes * 1024)}M")
        lines += ["--kill-on-invalid-dep=yes"] if self.after_ok else []
        return [*lines, *map(_directive, self.extras)]

    def overriding_variables(self, folder: Path) -> list[str]:
        """Name the variables by which a user's profile would beat the script's own directives."""
        options = re.findall(r'(?:^|\s)"?--?([\w-]+)', " ".join(self.directives(folder)))
        names = [_VARIABLES.get(option, option.upper().replace("-", "_")) for option in options]
        return [f"SBATCH_{name}" for name in dict.fromkeys(" ".join(names).split())]

    @property
    def dependency(self) -> str:
        def numbers(jobs: Sequence[str]) -> str:
            return ":".join(job if job.isdigit() else f"${job.replace('-', '_')}" for job in jobs)

        conditions = {"afterok": self.after_ok, "afterany": self.after_any}
        return ",".join(f"{condition}:{numbers(jobs)}" for condition, jobs in conditions.items() if jobs)


def clock(seconds: float) -> str:
    """Write a time limit as Slurm reads it, rounded up to five minutes."""
    hours, minutes = divmod(5 * math.ceil(seconds / 300), 60)
    return f"{hours}:{minutes:02d}:00"


def write_submission(folder: Path, jobs: Sequence[Job], made: Sequence[Path], replaced: Sequence[str]) -> str:
    """Return the script that fills ``folder``, sends the jobs, and cancels the ``replaced`` ones."""
    environment = Environment(
        loader=PackageLoader("brainbraid.pipeline"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=_one_line,
    )
    environment.filters["quote"] = lambda path: shlex.quote(str(path))
    return environment.get_template("submission.sh").render(
        folder=folder, jobs=jobs, made=made, replaced=replaced, job_name=job_name, finished=FINISHED
    )


def _one_line(value: object) -> object:
    if _CONTROL.search(str(value)):
        raise UsageError(f"{str(value)!r} holds a tab or line break, which no job script can. Rename it.")
    return value


def _directive(option: str) -> str:
    """Write options as sbatch reads them in a script, where ``#`` starts a comment and nothing expands."""
    try:
        words = shlex.split(option if option.startswith("-") else f"--{option}")
    except ValueError as error:
        raise UsageError(f"The sbatch option {option!r} cannot be read: {error}.") from None
    escaped = [re.sub(r'["\\]', r"\\\g<0>", word) for word in words]
    return " ".join(f'"{word}"' if re.search(r"""[\s"'#\\]""", word) else word for word in escaped)
