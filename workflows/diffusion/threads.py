"""Array work spread over the granted cores, with the same result on any number of them."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import numba
from threadpoolctl import threadpool_limits

Result = TypeVar("Result")


def each(function: Callable[..., Result], *arguments: Iterable[Any]) -> Iterator[Result]:
    """Map in order. The function should spend its time in numpy or scipy, which release the GIL."""
    with ThreadPoolExecutor(numba.get_num_threads()) as pool:
        yield from pool.map(function, *arguments)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Decorate a step. BLAS threads would compete with those of :func:`each`, and reorder sums."""
    with threadpool_limits(1, "blas"):
        yield
