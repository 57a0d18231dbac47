"""Factorisation of symmetric positive definite matrices in lanes.

A pivot is never taken below the rounding error of its diagonal entry, so a matrix that rounding has
left singular still has a finite factor, a finite log-determinant and a finite inverse. The larger
the matrices, the less is unrolled: entries, then rows, then panels, and then `large_matrices`.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from . import large_matrices
from .elementary import epsilon, larger, log, log_gap, log_product, reciprocal
from .linalg import (
    Entries,
    Triangle,
    diagonal,
    gram,
    identity,
    matmul,
    matvec,
    outer,
    product,
    symmetrized,
    transpose,
)
from .xla.broadcasting import apart, linearly
from .xla.device import fenced, in_single_kernel
from .xla.lanes import least, slots, total
from .xla.settings import custom_jvp

_ENTRYWISE_LIMIT = 8  # up to this size a determinant is one kernel, unrolled entry by entry
_ROWWISE_LIMIT = 16  # up to this size each row is a kernel; beyond, compiling would take too long
#: Up to this size matrices are eliminated in lanes, and beyond it by a library.
LANES_LIMIT = 40

_TERMS = 12  # rows subtracted in one kernel; the multipliers of more would not stay in registers
_PANEL = 8  # rows eliminated between two passes over the rest of a large matrix

#: A matrix's pivots: a list where they are few, so that they need never be written to memory.
Pivots: TypeAlias = Sequence[Array] | Array


class _Panel(NamedTuple):
    """Finished rows of a Gaussian elimination, from their first pivot's column on."""

    rows: Array
    pivots: Array


def _by_rows(row_of: Callable[[int], Array], size: int) -> tuple[list[Array], list[Array]]:
    """Gaussian elimination on the rows ``row_of(k)``, each from its diagonal on, and its pivots."""

    def cleared(row: Array, rows: list[Array], scales: list[Array]) -> Array:
        for done, scale in zip(rows, scales, strict=True):
            start = len(done) - len(row)
            multiplier = lax.mul(lax.slice_in_dim(done, start, start + 1), scale)
            row = lax.sub(row, lax.mul(multiplier, lax.slice_in_dim(done, start, None)))
        return row

    def next_row(rows: list[Array], scales: list[Array]) -> tuple[Array, Array, Array]:
        row = given = row_of(len(rows))
        for k in range(0, len(rows), _TERMS):
            some = rows[k : k + _TERMS], scales[k : k + _TERMS]
            row = (fenced(cleared) if k else cleared)(row, *some)
        pivot = larger(row[:1], epsilon(row) * given[:1])
        return row, pivot, 1 / pivot

    rows, scales, found = list[Array](), list[Array](), []
    for _ in range(size):
        row, pivot, scale = fenced(next_row)(rows, scales)
        rows.append(row)
        scales.append(scale)
        found.append(pivot)
    return rows, found


@fenced
def _clear_below(rows: Array, row: Array, pivot: Array, k: Array) -> Array:
    return rows - outer(jnp.where(slots(row[: len(rows)]) > k, row[: len(rows)] / pivot, 0), row)


@fenced
def _remainder(system: Array, panel: _Panel) -> Array:
    width = len(panel.pivots)
    rows = panel.rows[:, width:]
    multipliers = fenced(jnp.divide)(rows[:, : len(system) - width], panel.pivots[:, None])
    return system[width:, width:] - product(transpose(multipliers), rows)


def _next_panel(rows: Array, smallest: Array) -> _Panel:
    def step(k: Array, rows: Array) -> Array:
        return _clear_below(rows, rows[k], jnp.maximum(rows[k, k], smallest[k]), k)

    width = len(rows)
    rows = lax.scan(lambda r, k: (step(k, r), None), rows, jnp.arange(width - 1, dtype="int32"))[0]
    return _Panel(rows, jnp.maximum(diagonal(rows[:, :width]), smallest[:width]))


def _beside(rows: Array, right: Array, axis: int) -> Array:
    lanes = jnp.broadcast_shapes(rows.shape[axis + 1 :], right.shape[axis + 1 :])
    wide = [jnp.broadcast_to(x, x.shape[: axis + 1] + lanes) for x in (rows, right)]
    return jnp.concatenate(wide, axis)


def _eliminate(matrix: Array, right: Array | None) -> list[_Panel]:
    """Gaussian elimination on ``[matrix | right]``."""
    system = matrix if right is None else _beside(matrix, right, 1)
    if len(matrix) <= _ROWWISE_LIMIT:
        rows, found = _by_rows(lambda k: system[k, k:], len(matrix))
        return [_Panel(row[None], pivot) for row, pivot in zip(rows, found, strict=True)]
    lanes, panels = system.shape[2:], list[_Panel]()
    if lanes[-1:] > (1,):  # a short last axis would be unrolled, and then not vectorised
        system = lax.collapse(system, 2)
    smallest = epsilon(matrix) * diagonal(system[:, : len(matrix)])
    for start in range(0, len(matrix), _PANEL):
        if panels:
            system = _remainder(system, panels[-1])
        panels.append(_next_panel(system[:_PANEL], smallest[start:]))
    return [_Panel(x.reshape(x.shape[:2] + lanes), y.reshape(len(y), *lanes)) for x, y in panels]


@fenced
def _assemble(panels: list[_Panel]) -> tuple[Array, Array]:
    """The Cholesky factor, and the right-hand side divided by it."""
    columns = panels[0].rows.shape[1]
    lanes = [(0, 0)] * (panels[0].rows.ndim - 2)
    blocks = [jnp.pad(rows, [(0, 0), (columns - rows.shape[1], 0), *lanes]) for rows, _ in panels]
    rows, pivots = jnp.concatenate(blocks), jnp.concatenate([pivots for _, pivots in panels])
    scale, size = lax.rsqrt(pivots), len(pivots)
    row, column = slots(rows), slots(pivots)
    square = jnp.where(row > column, transpose(rows[:, :size]), jnp.where(row == column, pivots, 0))
    return square * scale, rows[:, size:] * scale[:, None]


class Factors(NamedTuple):
    """``root @ root.T`` is the matrix, and ``whitener`` is the inverse of the lower ``root``."""

    root: Array
    whitener: Array

    @property
    def inverse(self) -> Array:
        return gram(self.whitener)

    @property
    def logdet(self) -> Array:
        return 2 * total(log(diagonal(self.root)))


@custom_jvp
@jax.jit
def factorize(matrix: Array) -> Factors:
    """The Cholesky factor and its inverse."""
    if len(matrix) == 1:
        return Factors(jnp.sqrt(matrix), 1 / jnp.sqrt(matrix))
    if len(matrix) > LANES_LIMIT:
        return Factors(*large_matrices.root_and_whitener(matrix))
    return Factors(*_assemble(_eliminate(matrix, identity(matrix))))


@factorize.defjvp
def _factorize_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Factors, Factors]:
    root, whitener = factors = factorize(*primals)

    def response(change: Array) -> Factors:
        white = matmul(matmul(whitener, symmetrized(change)), transpose(whitener))
        lower = white * ((slots(white) >= slots(white[0])) - identity(white) / 2)
        return Factors(matmul(root, lower), -matmul(lower, whitener))

    return factors, linearly(response, *tangents)


@custom_jvp
@jax.jit
def cholesky(matrix: Array) -> Array:
    """The lower Cholesky factor alone."""
    if len(matrix) > LANES_LIMIT:
        return large_matrices.cholesky(matrix)
    return _assemble(_eliminate(matrix, None))[0] if len(matrix) > 1 else jnp.sqrt(matrix)


@cholesky.defjvp
def _cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return jax.jvp(lambda matrix: factorize(matrix).root, primals, tangents)


def inverse(matrix: Array) -> Array:
    return factorize(matrix).inverse


def pivots_and_distance(
    entry: Callable[[Entries], Array], size: int, gap: Array | None = None
) -> tuple[Pivots, Array]:
    """A matrix's pivots, whose product is its determinant, and ``gap @ inverse @ gap``.

    This is the kernel of the greedy loop. ``entry(index)`` gives ``matrix[index]``, so that a small
    matrix that is a blend of two others is never written to memory.
    """
    if size <= _ENTRYWISE_LIMIT:
        return _by_entries(entry, size, gap)[:2]
    if size > LANES_LIMIT:
        return large_matrices.pivots_and_distance(entry(...), gap)

    def row_of(k: int) -> Array:
        if gap is None:
            return entry((k, slice(k, size)))
        row = entry((k, slice(k, size + 1)))
        if len(row) == size - k:
            return _beside(row, gap[k : k + 1], 0)
        # A `Triangle` has room for the gap, and a choice vectorises where a join may not.
        return jnp.where(slots(row) == size - k, gap[k], row)

    # In a loop's routine, the pairs are worth the longer compilation.
    if size <= _ROWWISE_LIMIT or (in_single_kernel() and gap is not None):
        ends, found = _by_rows(row_of, size)
    else:
        panels = _eliminate(entry(...), None if gap is None else gap[:, None])
        ends, found = [panel.rows[:, -1] for panel in panels], [panel.pivots for panel in panels]
    return [x for some in found for x in some], _distance(ends, found)


@fenced
def _distance(ends: list[Array], found: list[Array]) -> Array:
    """From arrays that end in the eliminated gap's entries, beside their pivots."""
    parts = (total(x[-len(some) :] ** 2 / some) for x, some in zip(ends, found, strict=True))
    return functools.reduce(operator.add, parts)


def _by_entries(
    entry: Callable[[Entries], Array], size: int, gap: Array | None
) -> tuple[list[Array], Array, dict[tuple[int, int], Array]]:
    """The pivots, the distance, and the multipliers, which are a unit lower factor's entries."""
    lower = {(i, j): entry((i, j)) for i in range(size) for j in range(i + 1)}
    smallest = [epsilon(lower[0, 0]) * lower[k, k] for k in range(size)]
    rest = [] if gap is None else list(gap)
    pivots, distance, multipliers = [], jnp.zeros_like(lower[0, 0]), {}
    for k in range(size):
        pivots.append(larger(lower[k, k], smallest[k]) if k else lower[0, 0])
        scale = reciprocal(pivots[k])
        if gap is not None:
            distance += rest[k] * scale * rest[k]
        for i in range(k + 1, size):
            multipliers[i, k] = lower[i, k] * scale
            if gap is not None:
                rest[i] -= multipliers[i, k] * rest[k]
            for j in range(k + 1, i + 1):
                lower[i, j] -= multipliers[i, k] * lower[j, k]
    return pivots, distance, multipliers


def pivots(matrix: Array | Triangle) -> Pivots:
    return pivots_and_distance(lambda index: matrix[index], len(matrix))[0]


_log_apart = fenced(lambda factors: log_product(factors))


def log_volume(found: Pivots, *more: Array) -> Array:
    """The log of the product of pivots, and of any more factors."""
    if isinstance(found, Array):
        return total(log(found)) + sum(map(log, more))
    return (log_product if len(found) <= _ENTRYWISE_LIMIT else _log_apart)([*found, *more])


def is_definite(matrix: Array, roundings: float) -> Array:
    """Whether each pivot is above so many roundings of its diagonal entry, which is positive."""
    margin = roundings * epsilon(matrix)
    if len(matrix) > LANES_LIMIT:
        threshold = margin * diagonal(matrix)
        return least((large_matrices.unlifted_pivots(matrix) > threshold) & (threshold > 0))
    thresholds = [margin * matrix[k, k] for k in range(len(matrix))]
    pairs = zip(pivots(matrix), thresholds, strict=True)
    return functools.reduce(operator.and_, ((x > bar) & (bar > 0) for x, bar in pairs))


@custom_jvp
@fenced
def logdet_and_distance(matrix: Array, gap: Array) -> tuple[Array, Array]:
    """The log-determinant, and ``gap @ inverse @ gap``."""
    found, distance = pivots_and_distance(lambda index: matrix[index], len(matrix), gap)
    return log_volume(found), distance


@logdet_and_distance.defjvp
def _logdet_and_distance_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    precision, (matrix_change, gap_change) = inverse(primals[0]), tangents
    pull = matvec(precision, primals[1])
    slope = 2 * total(pull * gap_change) - total(total(outer(pull, pull) * matrix_change))
    return logdet_and_distance(*primals), (total(total(precision * matrix_change)), slope)


@fenced
def logdet_gap(root: Array, whitener: Array) -> Array:
    """``tr X - d - log det X`` for ``X = inverse(B) @ A``, from A's root and B's whitener.

    It is a sum of terms that are each of second order in ``A - B``, so nothing cancels.
    """
    squares = product(whitener, root) ** 2
    beside = total(total(jnp.where(slots(squares) == slots(squares[0]), 0, squares)))
    return beside + total(log_gap((diagonal(whitener) * diagonal(root)) ** 2))


@fenced
def _gap_by_entries(gap: Array, ours: Array, theirs: Array) -> Array:
    tops, _, upper = _by_entries(lambda index: ours[index], len(gap), None)
    bottoms, value, lower = _by_entries(lambda index: theirs[index], len(gap), gap)
    for j, top in enumerate(tops):
        # Below its diagonal, a column of their unit factor's inverse times ours.
        column = dict[int, Array]()
        for i in range(j + 1, len(gap)):
            column[i] = upper[i, j] - lower[i, j] - sum(lower[i, k] * x for k, x in column.items())
            value += column[i] * top * (column[i] * reciprocal(bottoms[i]))
        value += log_gap(apart(top / bottoms[j]))
    return value


@fenced
def squared_distance(whitener: Array, gap: Array) -> Array:
    return total(product(whitener, gap[:, None])[:, 0] ** 2)


def gaussian_gap(gap: Array, ours: Array, theirs: Array) -> Array:
    """Twice the KL divergence between Gaussians whose means are ``gap`` apart. Nothing cancels."""
    one_to_one = ours.shape == theirs.shape  # so that no factor would serve twice
    if len(gap) > LANES_LIMIT:  # below, the library would leave its threads spinning beside ours
        return large_matrices.gaussian_gap(gap, ours, theirs)
    if len(gap) <= _ENTRYWISE_LIMIT and one_to_one:
        return _gap_by_entries(gap, ours, theirs)
    whitener = factorize(theirs).whitener
    return logdet_gap(cholesky(ours), whitener) + squared_distance(whitener, gap)


@custom_jvp
@fenced
def logdet_and_error(matrix: Array | Triangle) -> tuple[Array, Array]:
    """The log-determinant, and about how far rounding can move it, which has no derivative."""
    found = pivots(matrix)
    if isinstance(found, Array):
        lost = total(diagonal(matrix[...]) / found)
    else:
        shares = (matrix[k, k] * reciprocal(pivot) for k, pivot in enumerate(found))
        lost = functools.reduce(operator.add, shares)
    value = log_volume(found)
    return value, epsilon(value) * (lost + jnp.abs(value))


@logdet_and_error.defjvp
def _logdet_and_error_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    slope = total(total(inverse(primals[0][...]) * tangents[0][...]))
    return logdet_and_error(*primals), (slope, jnp.zeros_like(slope))


def logdet(matrix: Array) -> Array:
    return logdet_and_error(matrix)[0]
