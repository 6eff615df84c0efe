"""Wide blocks, rewritten in the span of their training rows.

With more features than rows, a first layer can learn nothing outside that span. Rotating into it keeps all
distances between training rows, and makes the cost of training independent of the number of features.
"""

import math

import torch
from torch import Tensor

from brainbraid.models.blocks import Blocks, Floats
from brainbraid.models.genetics import SNP

_WIDE = 512  # narrower blocks are cheap as they are
_ROUND = 64  # folds that differ by a few rows get the same width, and so can share a stack

Bases = list[Floats | None]  # per modality, (features, coordinates), or None if it stays as it is


def learn_bases(blocks: Blocks) -> Bases:
    size = _ROUND * math.ceil(len(blocks) / _ROUND)
    # A basis is saved with the model, and the training rows can be read from it: never so for genotypes.
    return [
        _basis(block, size) if block.shape[1] > max(_WIDE, size) and name != SNP else None
        for name, block in zip(blocks.modalities, blocks.values, strict=True)
    ]


def reduced_widths(widths: list[int], bases: Bases) -> list[int]:
    return [width if basis is None else basis.shape[1] for width, basis in zip(widths, bases, strict=True)]


def reduce(x: Tensor, widths: list[int], bases: Bases) -> Tensor:
    """The (rows, features) matrix `x`, with coordinates in place of its wide blocks."""
    parts = zip(x.split(widths, dim=1), bases, strict=True)
    return torch.cat([block if basis is None else block @ torch.tensor(basis) for block, basis in parts], 1)


def _basis(block: Floats, size: int) -> Floats:
    """Orthonormal axes, scaled to give coordinates of about unit variance.

    The principal axes are mixed by a fixed rotation, as Adam would otherwise learn fastest along the weakest.
    """
    x = torch.tensor(block)
    variances, vectors = torch.linalg.eigh(x @ x.T)
    inverse = torch.where(variances > 1e-9 * variances[-1], variances.rsqrt(), 0)
    draws = torch.randn(size, len(x), dtype=x.dtype, generator=torch.Generator().manual_seed(0))
    mixing = (vectors * inverse) @ vectors.T @ torch.linalg.qr(draws).Q.T
    basis: Floats = (x.T @ mixing * math.sqrt(size / x.shape[1])).numpy()
    return basis
