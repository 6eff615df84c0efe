"""How the tracking code is compiled, cached and spread over threads.

Kernels are serial, allocate nothing and release the GIL. Threads take fixed blocks of work whose
results are gathered in order, so no result depends on the number of threads.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import register_jitable
from threadpoolctl import ThreadpoolController

from brainbraid.workflows.images import Array

Function = TypeVar("Function", bound=Callable[..., Any])
Item = TypeVar("Item")
Result = TypeVar("Result")

_OPTIONS = {
    # Without reference counts, handing arrays to a helper costs nothing.
    "_nrt": False,
    "error_model": "numpy",
    # NaN keeps its meaning, so that bounds checks hold for it.
    "fastmath": {"contract", "reassoc", "arcp", "nsz", "afn"},
}


def inline(function: Function) -> Function:
    """Let kernels call a function, which stays plain Python for other callers."""
    function.__dict__["inlined"] = True
    return cast(Function, register_jitable(forceinline=True, **_OPTIONS)(function))


def kernel(function: Function) -> Function:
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


def in_order(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Map on as many threads as numba is allowed, holding only a few results at a time."""
    threads = numba.get_num_threads()
    with _pools().limit(limits=1, user_api="blas"):
        if threads == 1:
            yield from map(function, items)
            return
        with ThreadPoolExecutor(threads) as pool:
            waiting: deque[Future[Result]] = deque()
            for item in items:
                waiting.append(pool.submit(function, item))
                if len(waiting) > 3 * threads:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()


def by_blocks(function: Callable[[slice], Array], count: int, size: int) -> Array:
    """Compute the ``count`` rows of an array, at least one, in blocks of ``size``."""
    blocks = [slice(first, min(first + size, count)) for first in range(0, count, size)]
    result = np.empty(0)
    for rows, block in zip(in_order(function, blocks), blocks, strict=True):
        if block.start == 0:
            result = np.empty((count, *rows.shape[1:]), rows.dtype)
        result[block] = rows
    return result


@cache
def _pools() -> ThreadpoolController:
    return ThreadpoolController()


def _parts(function: Callable[..., Any]) -> set[Callable[..., Any]]:
    used = [function.__globals__.get(name) for name in function.__code__.co_names]
    used += [cell.cell_contents for cell in function.__closure__ or ()]
    return {function}.union(*(_parts(part) for part in used if callable(part) and hasattr(part, "inlined")))
