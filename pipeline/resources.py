"""How many cores and how much memory a run may use, and telling the numerical libraries."""

import os
import sys
import tempfile
from pathlib import Path

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS",
)


def granted_cores() -> int:
    """Return the cores of the allocation, not of the node."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota, _, period = _control_group("cpu.max").partition(" ")
    if quota.isdigit():
        cores = min(cores, max(1, round(int(quota) / int(period))))
    return min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", cores)))


def granted_memory() -> float:
    """Return the memory of the allocation, in GB."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30]
    if megabytes := int(os.environ.get("SLURM_MEM_PER_NODE", 0)):
        limits.append(megabytes / 1024)
    if megabytes := int(os.environ.get("SLURM_MEM_PER_CPU", 0)):
        limits.append(megabytes * granted_cores() / 1024)
    if (text := _control_group("memory.max")).isdigit():
        limits.append(int(text) / 2**30)
    return min(limits)


def environment(threads: int) -> dict[str, str]:
    """Return the variables for a process with this many threads; libraries read them on import."""
    variables = dict.fromkeys(_THREAD_VARIABLES, str(threads)) | {"NO_ET": "1"}
    caches = {"NUMBA_CACHE_DIR": "numba", "MPLCONFIGDIR": "matplotlib", "PYDRA_HASH_CACHE": "pydra"}
    return variables | {name: os.environ.get(name) or str(_cache() / part) for name, part in caches.items()}


def limit_threads(threads: int) -> None:
    """Apply :func:`environment` to this process, if it has not loaded the numerical libraries yet."""
    if "numpy" not in sys.modules:
        os.environ.update(environment(threads))


def _cache() -> Path:
    """Return a folder for compiled code that can be written even where the home cannot."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "brainbraid"  # noqa: PTH111
    for folder in (usual, Path(tempfile.gettempdir()) / f"brainbraid-{os.getuid()}"):
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError:
            continue
        # Compiled code is run from here, so the folder must be the user's own.
        if folder.stat().st_uid == os.getuid() and os.access(folder, os.W_OK):
            return folder
    return Path(tempfile.mkdtemp(prefix="brainbraid-"))


def _control_group(name: str) -> str:
    """Return a limit that a container sets."""
    path = Path("/sys/fs/cgroup") / name
    return path.read_text().strip() if path.exists() else ""
