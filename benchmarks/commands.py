"""Running a command as a user would, and what it costs."""

import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Cost:
    seconds: float
    gigabytes: float
    """The peak over time of all its processes together, with shared pages counted once."""

    def __str__(self) -> str:
        return f"{self.seconds:.0f} s, {self.gigabytes:.1f} GB"


def measure(*words: object, **options: object) -> Cost:
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(list(map(str, words)), stdout=sys.stderr, **options)
    while True:
        with suppress(psutil.Error):
            peak = max(peak, sum(own.memory_full_info().pss for own in [process, *process.children(True)]))
        with suppress(psutil.TimeoutExpired):
            if status := process.wait(0.5):
                raise subprocess.CalledProcessError(status, process.args)
            return Cost(time.perf_counter() - start, peak / 2**30)


def brainbraid(*words: object) -> Cost:
    return measure(f"{sys.prefix}/bin/brainbraid", *words)
