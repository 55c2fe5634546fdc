"""The matrices of Winograd's F(m x m, 3 x 3), by the Toom-Cook construction.

Along one axis, the m outputs of a correlation are Aᵀ[(G · kernel) ⊙ (Bᵀ · input)].
"""

from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

TILE_SIZES = 4, 5, 6  # m
_ROOTS = np.array([0, 1, -1, 2, -2, 1 / 2, -1 / 2])  # tile size m uses m + 1 of them, and infinity
MINUS_ONE = 2  # its index in `_ROOTS`


class Matrices(NamedTuple):
    """The transforms of one tile size. A list contains factors, in the order of application."""

    kernel: np.ndarray  # G
    input: list[np.ndarray]  # Bᵀ
    output: list[np.ndarray]  # Aᵀ
    gradient: list[np.ndarray]  # A


def _build_matrices(tile_size: int) -> Matrices:
    roots = _ROOTS[: tile_size + 1]
    basis = [polyfromroots(np.delete(roots, index)) for index in range(len(roots))]
    scales = [polyval(root, polynomial) for root, polynomial in zip(roots, basis, strict=True)]
    input_matrix = np.vstack([np.pad(basis, ((0, 0), (0, 1))), polyfromroots(roots)])
    kernel, gradient = (
        np.vstack([np.vander(roots, count, increasing=True), np.eye(count)[-1]])
        for count in (3, tile_size)
    )
    # Opposite roots share their even and odd terms, so this factor saves a third of the additions.
    butterfly = np.eye(tile_size + 2)
    for index in range(1, tile_size, 2):
        butterfly[index : index + 2, index : index + 2] = [[1, 1], [1, -1]]
    input_terms, gradient_terms = (np.linalg.solve(butterfly, m) for m in (input_matrix, gradient))
    return Matrices(
        kernel=kernel / np.append(scales, 1)[:, None],
        input=[input_terms, butterfly],
        output=[butterfly, gradient_terms.T],
        gradient=[gradient_terms, butterfly],
    )


MATRICES = {tile_size: _build_matrices(tile_size) for tile_size in TILE_SIZES}
