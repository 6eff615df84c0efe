"""Many small positive definite systems, solved side by side."""

import numpy as np

from brainbraid.workflows.diffusion.compiled import kernel
from brainbraid.workflows.images import Array


@kernel
def solve_packed(matrices: Array, vectors: Array) -> None:
    """Solve positive definite systems in place; the last axis runs over the systems.

    ``matrices`` holds lower triangles, row by row. It gets the Cholesky factors, with reciprocals on
    the diagonal.
    """
    size, systems = vectors.shape
    for i in range(size):
        row = i * (i + 1) // 2
        for j in range(i + 1):
            other = j * (j + 1) // 2
            entry, pivot = matrices[row + j], matrices[other + j]
            for k in range(j):
                a, b = matrices[row + k], matrices[other + k]
                for system in range(systems):
                    entry[system] -= a[system] * b[system]
            if j < i:
                for system in range(systems):
                    entry[system] *= pivot[system]
                    vectors[i, system] -= entry[system] * vectors[j, system]
            else:
                for system in range(systems):
                    entry[system] = np.float32(1) / np.sqrt(max(entry[system], np.float32(1e-6)))
                    vectors[i, system] *= entry[system]
    for i in range(size - 1, -1, -1):
        row = i * (i + 1) // 2
        known, pivot = vectors[i], matrices[row + i]
        for system in range(systems):
            known[system] *= pivot[system]
        for j in range(i):
            unknown, entry = vectors[j], matrices[row + j]
            for system in range(systems):
                unknown[system] -= entry[system] * known[system]
