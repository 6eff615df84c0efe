"""Array work spread over the granted cores, with the same result on any number of them."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numba
import numpy as np
from threadpoolctl import ThreadpoolController

from brainbraid.workflows.images import Array

_SMALLEST_SLAB = 200_000
"""Fewer values take less time than starting a thread does."""


def each[Result](function: Callable[..., Result], *arguments: Iterable[Any]) -> Iterator[Result]:
    """Map in order on as many threads as numba is allowed, holding only a few results at a time.

    The function should spend its time in numpy, scipy or a kernel, which release the GIL.
    """
    threads = numba.get_num_threads()
    with one_blas_thread():
        if threads == 1:
            yield from map(function, *arguments, strict=True)
            return
        # numba's count is kept by thread, so a call of this function inside ``function`` starts no more.
        with ThreadPoolExecutor(threads, initializer=numba.set_num_threads, initargs=(1,)) as pool:
            yield from pool.map(function, *arguments, buffersize=3 * threads)


def by_blocks(function: Callable[[slice], Array], count: int, size: int) -> Array:
    """Compute the ``count`` rows of an array, at least one, in blocks of ``size``."""
    blocks = [slice(first, min(first + size, count)) for first in range(0, count, size)]
    result = np.empty(0)
    for rows, block in zip(each(function, blocks), blocks, strict=True):
        if block.start == 0:
            result = np.empty((count, *rows.shape[1:]), rows.dtype)
        result[block] = rows
    return result


def by_slabs(kernel: Callable[..., None], *arguments: Any) -> None:
    """Have ``kernel(*arguments, first, last)`` fill those planes of its last argument, a slab to a thread."""
    out = arguments[-1]
    slabs = min(numba.get_num_threads(), len(out), out.size // _SMALLEST_SLAB)
    if slabs < 2:
        kernel(*arguments, 0, len(out))
    else:
        edges = [len(out) * slab // slabs for slab in range(slabs + 1)]
        list(each(partial(kernel, *arguments), edges[:-1], edges[1:]))


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Decorate a step. BLAS threads would compete with those of :func:`each`, and reorder sums."""
    with _pools().limit(limits=1, user_api="blas"):
        yield


@cache
def _pools() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (its own BLAS must be loaded to be found)

    return ThreadpoolController()
