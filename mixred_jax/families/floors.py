"""The floor that keeps singular covariances finite, and the test of what counts as a covariance."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from ..numerics.cholesky import is_definite
from ..numerics.elementary import bits, epsilon, log, ratio
from ..numerics.linalg import diagonal, diagonal_matrix, outer, symmetrized, transpose
from ..numerics.xla.device import fenced, unless
from ..numerics.xla.lanes import greatest, least, over_events, slots, total

#: The asymmetry and the negative eigenvalue that a covariance may have, in correlation units.
TOLERANCE = 1e-3
_SLACK = 1.02  # so that rounding does not refuse what is right at the tolerance
_POINT_MASS = 1e-6  # the variance given where there is none, relative to the axis's typical one
_MOST_BY_ENTRIES = 8  # dimensions up to which a test is one kernel, which writes no matrix
_RESOLVED = 8  # a pivot above this many roundings of its variance is left alone


def typical(values: Array, counted: Array) -> Array:
    """The geometric mean over the slots of ``values[d, n, lanes]``, and 0 where none counts."""
    count = total(counted.astype(values.dtype), -2)
    logs = total(log(jnp.where(counted, values, 1)), -2)
    return jnp.where(count > 0, jnp.exp(ratio(logs, count)), 0)[..., None, :]


def _sorted(values: Array) -> Array:
    """Over the slots, with NaN last. As integers, which take far less code to compare."""

    def mirrored(x: Array) -> Array:
        return jnp.where(x < 0, x ^ jnp.iinfo(x.dtype).max, x)

    keys = lax.sort(mirrored(bits(values)), values.ndim - 2, is_stable=False)
    return lax.bitcast_convert_type(mirrored(keys), values.dtype)


def _squared_gap(means: Array) -> Array:
    """The typical squared gap between neighbouring distinct means on each axis; 1 if all agree."""
    ordered = _sorted(means)
    gaps = ordered - jnp.concatenate([ordered[..., :1, :], ordered[..., :-1, :]], -2)
    # Gaps at rounding level are what equal means look like after arithmetic.
    distinct = gaps > 4 * epsilon(means) * jnp.abs(ordered)
    gaps, rank = _sorted(jnp.where(distinct, gaps, jnp.inf)), 2 * slots(means[0])
    last = total(distinct.astype(jnp.int32), -2)[..., None, :] - 1
    share = jnp.where(rank == last, 1, 0.5).astype(gaps.dtype)  # of the one or two in the middle
    gap = total(jnp.where((abs(rank - last) <= 1) & (last >= 0), share * gaps, 0), -2)[..., None, :]
    return jnp.where(gap > 0, gap**2, 1)


def _filled(means: Array, variances: Array, live: Array) -> tuple[Array, Array]:
    """``variances[d, n, lanes]`` made positive, and the slots with one that is really negative."""
    usual = typical(variances, live & (variances > 0))
    floor = jnp.where(usual > 0, _POINT_MASS * usual, _squared_gap(jnp.where(live, means, jnp.nan)))
    floor = jnp.maximum(floor, jnp.finfo(floor.dtype).tiny / epsilon(floor))
    # A variance that was computed as a difference may come out just below zero.
    negative = greatest(variances < -_POINT_MASS * usual)
    return jnp.where(variances > 0, variances, floor), negative


def _for_padding_too(lift: Array, live: Array) -> Array:
    return jnp.where(live, lift, greatest(jnp.where(live, lift, 0), -2)[..., None, :])


def _holds_for_all(condition: Array, live: Array) -> Array:
    return greatest(jnp.where(live & ~condition, 1.0, 0.0)).max() == 0


def variance_floor(
    means: Array, variances: Array, live: Array, strength: float
) -> tuple[Array, Array]:
    """What to add to the variances, and which slots have a negative one."""

    def repair() -> tuple[Array, Array]:
        scale, negative = _filled(means, variances, live)
        lift = jnp.where(variances > 0, 0, scale * strength - variances)
        return _for_padding_too(lift, live), negative

    untouched = jnp.zeros_like(variances), jnp.zeros_like(live)
    return unless(_holds_for_all(least(variances) > 0, live), untouched, repair)


def is_resolved(matrix: Array) -> Array:
    """Whether a symmetric matrix is positive definite by a margin that its dtype can see."""
    return is_definite(matrix, _RESOLVED)


def rounding_share(variances: Array) -> float:
    """The share of its variances that makes definite a matrix that is singular to rounding."""
    return 2 * _RESOLVED * len(variances) * epsilon(variances)


@fenced
def _excess_asymmetry(matrix: Array, variances: Array) -> Array:
    deviation, tolerance = jnp.sqrt(variances), _SLACK * TOLERANCE
    if len(matrix) > _MOST_BY_ENTRIES:
        excess = jnp.abs(matrix - transpose(matrix)) - tolerance * outer(deviation, deviation)
        return over_events(greatest, excess, matrix.ndim - 2)
    deviations = jnp.unstack(deviation)
    excesses = (
        jnp.abs(matrix[i, j] - matrix[j, i]) - tolerance * deviations[i] * other
        for i in range(len(matrix))
        for j, other in enumerate(deviations[:i])
    )
    return functools.reduce(jnp.maximum, excesses, jnp.zeros_like(deviations[0]))


def is_asymmetric(matrix: Array, variances: Array) -> Array:
    return _excess_asymmetry(matrix, variances) > 0


def covariance_floor(
    means: Array, covariances: Array, live: Array, strength: float
) -> tuple[Array, Array, Array]:
    """What to add to the diagonals, and which slots are asymmetric and which indefinite."""

    def repair() -> tuple[Array, Array, Array]:
        scale, negative = _filled(means, variances, live)
        rounding = rounding_share(variances)
        rungs = jnp.asarray([rounding, _SLACK * TOLERANCE + rounding], scale.dtype)
        rounded, tolerable = lax.map(
            lambda rung: is_resolved(symmetric + diagonal_matrix(scale - variances + rung * scale)),
            rungs,
        )
        share = jnp.where(resolved > 0, 0, 2 * jnp.where(rounded, rungs[0], rungs[1]))
        lift = jnp.where(variances > 0, share * scale, scale * strength - variances)
        indefinite = negative | ~(tolerable | (resolved > 0))
        return _for_padding_too(lift, live), scale, indefinite

    symmetric, variances = symmetrized(covariances), diagonal(covariances)
    resolved = fenced(lambda x: jnp.where(is_resolved(x), 1.0, 0.0))(symmetric)
    untouched = jnp.zeros_like(variances), variances, jnp.zeros_like(live)
    lift, scale, indefinite = unless(_holds_for_all(resolved > 0, live), untouched, repair)
    return lift, is_asymmetric(covariances, scale), indefinite
