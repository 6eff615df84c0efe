"""What a benchmark measures with, and the rows that it gives."""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import psutil


@dataclass(frozen=True)
class Bench:
    """What each part is given."""

    data: Path
    """The folder of real data."""
    scratch: Path
    """An empty folder, which is deleted afterwards."""
    quick: bool
    """Use tiny inputs, only to show that the part runs."""


@dataclass(frozen=True)
class Cost:
    seconds: float
    gigabytes: float | None = None
    """The peak over time of all its processes together, with shared pages counted once."""

    @classmethod
    def of_steps(cls, steps: list[Self]) -> Self:
        """Of commands that ran one after the other."""
        return cls(sum(step.seconds for step in steps), max(step.gigabytes or 0 for step in steps))

    def __str__(self) -> str:
        seconds = f"{self.seconds:.3g}" if self.seconds < 10 else f"{self.seconds:,.0f}"
        return f"{seconds} s" + (f", {self.gigabytes:.1f} GB" if self.gigabytes else "")


@dataclass(frozen=True)
class Versus:
    """One job, done by brainbraid and by the fastest peer."""

    job: str
    ours: Cost
    peer: str
    theirs: Cost | None
    """None if the peer is not installed."""
    agreement: str = ""
    """How the two results compare, as measured in the same run."""


@dataclass(frozen=True)
class Growth:
    """One job on a small input and on a large one."""

    job: str
    interface: str
    """``command`` or ``Python``."""
    small: Cost
    large: Cost
    work: float
    """How many times the work the large input is: its voxels, steps or people over the small one's."""


def timed[T](function: Callable[..., T], *arguments: Any, **keywords: Any) -> tuple[Cost, T]:
    """Call a function in this process."""
    start = time.perf_counter()
    result = function(*arguments, **keywords)
    return Cost(time.perf_counter() - start), result


def measure(*words: object, **options: Any) -> Cost:
    """Run a command, whose output goes to stderr unless ``options`` (of ``Popen``) say otherwise."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(list(map(str, words)), **{"stdout": sys.stderr} | options)
    while True:
        with suppress(psutil.Error):
            peak = max(peak, sum(own.memory_full_info().pss for own in [process, *process.children(True)]))
        with suppress(psutil.TimeoutExpired):
            if status := process.wait(0.5):
                raise subprocess.CalledProcessError(status, process.args)
            seconds = time.perf_counter() - start
            # Memory is sampled twice a second, which says nothing of a short command.
            return Cost(seconds, peak / 2**30 if seconds > 2 else None)


def brainbraid(*words: object, **options: Any) -> Cost:
    return measure(f"{sys.prefix}/bin/brainbraid", *words, **options)
