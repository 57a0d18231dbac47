"""Cholesky factors of large matrices, by LAPACK or the accelerator's library.

Arguments and results are in lanes. A library gives up on a matrix that rounding has left singular.
Such a matrix gets the least share of its own diagonal, in steps of 16, with which it succeeds.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from .elementary import epsilon, log_gap
from .linalg import gram, transpose
from .solvers.driver import repeat
from .types import LaneTree
from .xla.broadcasting import apart
from .xla.device import on_cpu
from .xla.lanes import transposed

#: The largest dimension of a full matrix. Time grows as its cube.
MAX_DIMENSION = 4096
_RUNG = 16


def require_dimension(size: int) -> None:
    """Refuse matrices beyond the limit."""
    if size > MAX_DIMENSION:
        raise ValueError(
            f"The matrices are {size:,} by {size:,}, and the limit is {MAX_DIMENSION:,} "
            "dimensions. Use DiagonalGaussian, or project onto fewer axes."
        )


def _each(function: Callable[..., LaneTree], *matrices: Array) -> LaneTree:
    """Apply in lanes a function of single matrices, which get their two axes swapped.

    A CPU takes them one at a time. jaxlib would share a stack among XLA's threads and wait for
    them, which never ends if as many calls as there are threads do so at once.
    """
    require_dimension(len(matrices[0]))
    lanes = jnp.broadcast_shapes(*(x.shape[2:] for x in matrices))
    count = math.prod(lanes)

    def by_columns(*arrays: Array) -> LaneTree:
        return function(*(x.T for x in arrays))  # as LAPACK holds them, so that nothing moves

    def stacked(x: Array) -> Array:
        flat = transposed(x.reshape(len(x) * x.shape[1], -1)).reshape(x.shape[2:] + x.shape[:2])
        return jnp.broadcast_to(flat, lanes + x.shape[:2]).reshape(count, *x.shape[:2])

    one = sequential_vmap(by_columns) if on_cpu() else by_columns
    if count == 1:
        found = one(*(x.reshape(x.shape[:2]) for x in matrices))
        return jax.tree.map(lambda x: x.reshape(x.shape + lanes), found)
    return jax.tree.map(
        lambda x: transposed(x.reshape(count, -1)).reshape(x.shape[1:] + lanes),
        jax.vmap(one)(*map(stacked, matrices)),
    )


def _attempt(matrix: Array) -> Array:
    """The lower factor, which is NaN if there is none."""
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


def _root(matrix: Array) -> Array:
    eps, on_diagonal = epsilon(matrix), jnp.eye(len(matrix), dtype=bool)

    def climb(_: Array, rung: Array) -> Array:
        lift = 4 * eps * jnp.asarray(_RUNG, matrix.dtype) ** rung.astype(matrix.dtype)
        return _attempt(jnp.where(on_diagonal, matrix * (1 + lift), matrix)).T

    rungs = math.ceil(math.log(1 / eps, _RUNG))
    # A loop holds its state by rows, so the transpose is what it can hold without a copy.
    return repeat(climb, _attempt(matrix).T, lambda root: jnp.isnan(root[-1, -1]), rungs).state.T


def _solved(root: Array, right: Array) -> Array:
    return lax.linalg.triangular_solve(root, right, left_side=True, lower=True)


def _pivots(root: Array) -> Array:
    return root.diagonal() ** 2


def _squares(x: Array) -> Array:
    return apart(x * x).sum()


def cholesky(matrix: Array) -> Array:
    """The lower factor."""
    return _each(_root, matrix)


def root_and_whitener(matrix: Array) -> tuple[Array, Array]:
    """The lower factor and its inverse."""

    def both(matrix: Array) -> tuple[Array, Array]:
        root = _root(matrix)
        return root, _solved(root, jnp.zeros_like(root) + jnp.eye(len(root), dtype=root.dtype))

    return _each(both, matrix)


def pivots_and_distance(matrix: Array, gap: Array | None) -> tuple[Array, Array]:
    """The pivots ``[d, *lanes]``, and ``gap @ inverse @ gap``."""
    if gap is None:
        return _each(lambda x: _pivots(_root(x)), matrix), jnp.zeros_like(matrix[0, 0])

    def both(matrix: Array, gap: Array) -> tuple[Array, Array]:
        root = _root(matrix)
        return _pivots(root), _squares(_solved(root, gap))

    return _each(both, matrix, gap[None])


def unlifted_pivots(matrix: Array) -> Array:
    """The pivots ``[d, *lanes]``, which are NaN unless the matrix is positive definite."""
    return _each(lambda x: _pivots(_attempt(x)), lax.stop_gradient(matrix))


def pivot_blocks(matrix: Array, side: int) -> Array:
    """The pivots ``[side, side, blocks, *lanes]`` of an elimination by blocks.

    Their determinants multiply to the matrix's. The last is filled up with the identity.
    """
    index = np.arange(-(-len(matrix) // side) * side, dtype=np.int32).reshape(-1, side).T
    i, j = np.broadcast_arrays(index[:, None], index)
    inside = np.maximum(i, j) < len(matrix)
    roots = _each(lambda x: jnp.where(inside, _root(x)[i * inside, j * inside], i == j), matrix)
    return gram(transpose(roots))


def gaussian_gap(gap: Array, ours: Array, theirs: Array) -> Array:
    """``tr X - d - log det X + gap @ inverse(theirs) @ gap`` for ``X = inverse(theirs) @ ours``."""

    def one(ours: Array, theirs: Array, gap: Array) -> Array:
        ours, theirs = _root(ours), _root(theirs)
        beside = _squares(jnp.tril(_solved(theirs, ours), -1))
        along = apart(log_gap(_pivots(ours) / _pivots(theirs))).sum()
        return beside + along + _squares(_solved(theirs, gap))

    return _each(one, ours, theirs, gap[None])
