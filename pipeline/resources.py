"""How many cores and how much memory a run may use, and telling the numerical libraries."""

import hashlib
import os
import sys
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS",
)
# Slurm, Grid Engine, PBS Pro, Torque and LSF
_CORE_VARIABLES = (
    "SLURM_CPUS_PER_TASK",
    "SLURM_CPUS_ON_NODE",
    "NSLOTS",
    "NCPUS",
    "PBS_NUM_PPN",
    "LSB_DJOB_NUMPROC",
)
_CONTROL_GROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def granted_cores() -> int:
    """Return the cores of the allocation, not of the node."""
    cores = os.process_cpu_count() or 1
    quotas = _limits("", "cpu.max") + _limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    shares = [max(1, round(quota / period)) for quota, period in quotas]
    told = [int(text) for name in _CORE_VARIABLES if (text := os.environ.get(name, "")).isdigit()]
    return min([cores, *shares, *filter(None, told)])


def granted_memory() -> float:
    """Return the memory of the allocation, in GB."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30]
    if megabytes := int(os.environ.get("SLURM_MEM_PER_NODE", 0)):
        limits.append(megabytes / 1024)
    if megabytes := int(os.environ.get("SLURM_MEM_PER_CPU", 0)):
        limits.append(megabytes * granted_cores() / 1024)
    limits += [
        size / 2**30 for (size,) in _limits("", "memory.max") + _limits("memory", "memory.limit_in_bytes")
    ]
    return min(limits)


def environment(threads: int, *, caches: bool = True) -> dict[str, str]:
    """Return the variables for a process with this many threads; libraries read them on import."""
    variables = dict.fromkeys(_THREAD_VARIABLES, str(threads)) | {"NO_ET": "1"}
    if not caches:
        return variables
    folders = {"NUMBA_CACHE_DIR": _compiled_for(), "MPLCONFIGDIR": "matplotlib", "PYDRA_HASH_CACHE": "pydra"}
    return variables | {name: os.environ.get(name) or str(_cache() / part) for name, part in folders.items()}


def limit_threads(threads: int, *, caches: bool = True) -> None:
    """Apply :func:`environment` to this process, if it has not loaded the numerical libraries yet."""
    if "numpy" not in sys.modules:
        os.environ.update(environment(threads, caches=caches))


@cache
def _compiled_for() -> str:
    """Name a folder of numba's cache for this release on this kind of processor.

    numba numbers its files without a lock. Unlike nodes that filled one folder at the same time could be
    served each other's machine code, and a job that starts during an upgrade the last release's.
    """
    described = Path("/proc/cpuinfo")
    first = described.read_text().partition("\n\n")[0].splitlines() if described.exists() else []
    kind = [line for line in first if line.startswith(("model", "flags", "Features", "CPU part"))]
    digest = hashlib.sha256(repr([kind, version("numba")]).encode()).hexdigest()[:8]
    return f"numba-{version('brainbraid')}-{digest}"


@cache
def _cache() -> Path:
    """Return a folder for compiled code that can be written even where the home cannot."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "brainbraid"  # noqa: PTH111
    for folder in (usual, Path(tempfile.gettempdir()) / f"brainbraid-{os.getuid()}"):
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError:
            continue
        # Compiled code is run from here, so the folder must be the user's own.
        if folder.stat().st_uid == os.getuid() and _takes_data(folder):
            return folder
    return Path(tempfile.mkdtemp(prefix="brainbraid-"))


def _takes_data(folder: Path) -> bool:
    """Try a write, since permissions show neither a full disk nor a spent quota."""
    try:
        with tempfile.TemporaryFile(dir=folder) as stream:
            stream.write(bytes(2**16))
    except OSError:
        return False
    return True


def _limits(controller: str, *names: str) -> list[list[int]]:
    """Read a limit of this process's control group and of each above it. Version 2 names no controller."""
    groups = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    limits = []
    for _, controllers, group in (line.split(":", 2) for line in groups):
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents) if controller in controllers.split(",") else ():
            paths = [_CONTROL_GROUPS / controller / level / name for name in names]
            words = [word for path in paths if os.access(path, os.R_OK) for word in path.read_text().split()]
            if words and all(word.isdigit() for word in words):
                limits.append([int(word) for word in words])
    return limits
