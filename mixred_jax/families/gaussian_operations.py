"""The engine's operations on Gaussians, in lanes.

They use differences of means and never raw second moments or natural parameters, which cancel when
a mean lies many standard deviations from the origin.
"""

import jax.numpy as jnp
from jax import Array, lax

from ..numerics.cholesky import cholesky, factorize, inverse, logdet
from ..numerics.elementary import log
from ..numerics.groups import Groups, centered
from ..numerics.linalg import (
    diagonal,
    diagonal_matrix,
    gram,
    identity,
    matmul,
    matvec,
    outer,
    square,
    symmetrized,
    transpose,
)
from ..numerics.xla.device import fenced
from ..numerics.xla.lanes import least, select, slots, total
from .floors import covariance_floor, is_resolved, rounding_share, variance_floor
from .gaussian import LOG_TWO_PI, DiagonalGaussian, Gaussian
from .operations import (
    Blend,
    Examination,
    blend,
    constrained,
    entropy,
    examine,
    lifted,
    lowered,
    match_moments,
    match_naturals,
    rebuilt,
    resolved,
    scales,
    unit,
)


@examine.register
def _(p: Gaussian, live: Array, strength: float) -> Examination:
    lift, asymmetric, indefinite = covariance_floor(p.mean, p.covariance, live, strength)
    faults = {
        "the covariance is not symmetric": asymmetric,
        "the covariance is not positive semidefinite": indefinite,
    }
    return Examination(faults, lift)


@examine.register
def _(p: DiagonalGaussian, live: Array, strength: float) -> Examination:
    lift, negative = variance_floor(p.mean, p.variance, live, strength)
    return Examination({"a variance is negative": negative}, lift)


@unit.register
def _(p: Gaussian) -> Gaussian:
    covariance = jnp.zeros_like(p.covariance) + identity(p.covariance)
    return rebuilt(p, jnp.zeros_like(p.mean), covariance)


@unit.register
def _(p: DiagonalGaussian) -> DiagonalGaussian:
    return rebuilt(p, jnp.zeros_like(p.mean), jnp.ones_like(p.variance))


@lifted.register
def _(p: Gaussian, lift: Array) -> Gaussian:
    return rebuilt(p, p.mean, symmetrized(p.covariance) + diagonal_matrix(lift))


@lifted.register
def _(p: DiagonalGaussian, lift: Array) -> DiagonalGaussian:
    return rebuilt(p, p.mean, p.variance + lift)


def variances(p: Gaussian | DiagonalGaussian) -> Array:
    return diagonal(p.covariance) if isinstance(p, Gaussian) else p.variance


def _common_lift(variance: Array, floored: Array, groups: Groups) -> Array:
    """The floor that all of a group's members have, and so their barycenter has too."""
    common = -groups.greatest(lax.stop_gradient(variance - floored))
    return jnp.where(groups.mass > 0, common, 0)


def _has_extent(mean: Array, variance: Array, groups: Groups) -> Array:
    """Whether a group's members cover more than one point of each axis."""
    mean, variance = lax.stop_gradient((mean, variance))
    return (groups.greatest(variance) > 0) | (groups.greatest(mean) > -groups.greatest(-mean))


@lowered.register
def _(centers: Gaussian, members: Gaussian, floored: Gaussian, groups: Groups) -> Gaussian:
    variance = diagonal(members.covariance)
    lift = _common_lift(variance, diagonal(floored.covariance), groups)
    wide = _has_extent(members.mean, variance, groups) & (
        diagonal(centers.covariance) > lift * 1.001
    )
    covariance = (centers.covariance - diagonal_matrix(lift)) * outer(wide, wide)
    return rebuilt(centers, centers.mean, symmetrized(covariance))


@lowered.register
def _(
    centers: DiagonalGaussian, members: DiagonalGaussian, floored: DiagonalGaussian, groups: Groups
) -> DiagonalGaussian:
    lift = _common_lift(members.variance, floored.variance, groups)
    wide = _has_extent(members.mean, members.variance, groups) & (centers.variance > lift * 1.001)
    return rebuilt(centers, centers.mean, (centers.variance - lift) * wide)


@match_moments.register(Gaussian)
@fenced
def _gaussian_moments(p: Gaussian, groups: Groups) -> Gaussian:
    mean, offsets = centered(p.mean, groups)
    return rebuilt(p, mean, symmetrized(groups.mean(p.covariance + square(offsets))))


@match_moments.register
def _(p: DiagonalGaussian, groups: Groups) -> DiagonalGaussian:
    mean, offsets = centered(p.mean, groups)
    return rebuilt(p, mean, groups.mean(p.variance + offsets**2))


@match_naturals.register
def _(p: Gaussian, groups: Groups) -> Gaussian:
    anchor, offsets = centered(p.mean, groups)
    precisions = inverse(p.covariance)
    rough = inverse(groups.mean(precisions))
    # One Newton step on the differences takes out the error of inverting twice.
    residual = groups.mean(matmul(precisions, p.covariance - groups.spread(rough)))
    covariance = symmetrized(rough + matmul(rough, residual))
    shift = matvec(covariance, groups.mean(matvec(precisions, offsets)))
    return rebuilt(p, anchor + shift, covariance)


@match_naturals.register
def _(p: DiagonalGaussian, groups: Groups) -> DiagonalGaussian:
    anchor, offsets = centered(p.mean, groups)
    variance = 1 / groups.mean(1 / p.variance)
    return rebuilt(p, anchor + variance * groups.mean(offsets / p.variance), variance)


def crossed(
    p: Gaussian | DiagonalGaussian,
    q: Gaussian | DiagonalGaussian,
    a: Array | float,
    b: Array | float,
) -> tuple[Array, Array | bool]:
    """``b * spread_p + a * spread_q``, made safe, and whether it is positive definite."""
    full = isinstance(p, Gaussian)
    ours, theirs = (x.covariance if isinstance(x, Gaussian) else x.variance for x in (p, q))
    spread = b * ours + a * theirs
    if not any(isinstance(power, float) and power < 0 for power in (a, b)):
        return spread, True
    exists = is_resolved(lax.stop_gradient(spread)) if full else least(spread) > 0
    return select(exists, spread, ours + theirs), exists


@blend.register
def _(p: Gaussian, q: Gaussian, a: Array | float, b: Array | float) -> Blend:
    spread, exists = crossed(p, q, a, b)
    whitener = factorize(spread).whitener
    ours, theirs = transpose(matmul(whitener, p.covariance)), matmul(whitener, q.covariance)
    mean = p.mean + b * matvec(ours, matvec(whitener, q.mean - p.mean))
    return Blend(rebuilt(p, mean, symmetrized(matmul(ours, theirs))), exists)


@blend.register
def _(p: DiagonalGaussian, q: DiagonalGaussian, a: Array | float, b: Array | float) -> Blend:
    spread, exists = crossed(p, q, a, b)
    gain = p.variance / spread
    return Blend(rebuilt(p, p.mean + b * gain * (q.mean - p.mean), gain * q.variance), exists)


@entropy.register
def _(p: Gaussian) -> Array:
    return (len(p.mean) * (1 + LOG_TWO_PI) + logdet(p.covariance)) / 2


@entropy.register
def _(p: DiagonalGaussian) -> Array:
    return total(1 + LOG_TWO_PI + log(p.variance)) / 2


@resolved.register
def _(p: Gaussian) -> Gaussian:
    share = fenced(lambda x: jnp.where(is_resolved(x), 0, rounding_share(x)).astype(x.dtype))
    return rebuilt(p, p.mean, p.covariance * (1 + share(p.covariance) * identity(p.covariance)))


@scales.register
def _(p: Gaussian) -> Gaussian:
    deviation = jnp.sqrt(diagonal(p.covariance))
    return rebuilt(p, deviation, outer(deviation, deviation))


@scales.register
def _(p: DiagonalGaussian) -> DiagonalGaussian:
    return rebuilt(p, jnp.sqrt(p.variance), p.variance)


def stretched(root: Array, coordinates: Array) -> Array:
    """A positive definite matrix for any coordinates, and ``root @ root.T`` for zeros."""
    below = jnp.where(slots(coordinates) > slots(coordinates[0]), coordinates, 0)
    factor = below + diagonal_matrix(jnp.exp(diagonal(coordinates) / 2**0.5))
    return gram(transpose(matmul(root, factor)))


@constrained.register
def _(like: Gaussian, coordinates: Gaussian) -> Gaussian:
    root = cholesky(like.covariance)
    mean = like.mean + matvec(root, coordinates.mean)
    return rebuilt(like, mean, stretched(root, coordinates.covariance))


@constrained.register
def _(like: DiagonalGaussian, coordinates: DiagonalGaussian) -> DiagonalGaussian:
    mean = like.mean + jnp.sqrt(like.variance) * coordinates.mean
    return rebuilt(like, mean, like.variance * jnp.exp(2**0.5 * coordinates.variance))
