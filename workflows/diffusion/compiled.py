"""How kernels are compiled and cached. They are serial, allocate nothing and release the GIL."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba
from numba.extending import register_jitable

_OPTIONS = {
    # Without reference counts, handing arrays to a helper costs nothing.
    "_nrt": False,
    "error_model": "numpy",
    # NaN keeps its meaning, so that bounds checks hold for it.
    "fastmath": {"contract", "reassoc", "arcp", "nsz", "afn"},
}


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Let kernels call a function, which stays plain Python for other callers."""
    function.__dict__["inlined"] = True
    return cast(Function, register_jitable(forceinline=True, **_OPTIONS)(function))


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function on its first call, and keep the machine code for later processes.

    numba names a cache file after the function and renews it when that function's own file changes.
    Here the name also holds a digest of all that is inlined, so that each direction rule has its own
    file and an edited helper is never served stale.
    """
    digest = hashlib.sha256()
    parts = _parts(function)
    for name in sorted(f"{part.__module__}.{part.__name__}" for part in parts):
        digest.update(name.encode())
    for path in sorted({__file__, *(part.__code__.co_filename for part in parts)}):
        digest.update(Path(path).read_bytes())
    function.__qualname__ = f"{function.__name__}_{digest.hexdigest()[:16]}"
    return cast(Function, numba.njit(cache=True, nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(function))


def _parts(function: Callable[..., Any]) -> set[Callable[..., Any]]:
    used = [function.__globals__.get(name) for name in function.__code__.co_names]
    used += [cell.cell_contents for cell in function.__closure__ or ()]
    return {function}.union(*(_parts(part) for part in used if callable(part) and hasattr(part, "inlined")))
