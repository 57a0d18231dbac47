"""``KL(p || q)`` for each family, in lanes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from ..families import (
    Bernoulli,
    DiagonalGaussian,
    ExponentialFamily,
    Gamma,
    Gaussian,
    InverseWishart,
    Poisson,
    Product,
)
from ..families.discrete import outcome_divergence, outcomes
from ..families.inverse_wishart import harmonic_mean
from ..families.operations import unsupported
from ..families.product import summed
from ..numerics import large_matrices
from ..numerics.cholesky import (
    cholesky,
    factorize,
    gaussian_gap,
    logdet_and_error,
    logdet_gap,
    squared_distance,
)
from ..numerics.elementary import epsilon, log_gap, ratio, weighted
from ..numerics.groups import Groups
from ..numerics.linalg import gram, matmul, matvec, outer, transpose
from ..numerics.special import shape_divergence
from ..numerics.types import Components
from ..numerics.xla.broadcasting import minus, scaled_change
from ..numerics.xla.device import unless
from ..numerics.xla.lanes import join, per_component, pick, total
from ..numerics.xla.settings import custom_jvp

_MOST_IN_LANES = 16  # dimensions up to which a member's own divergence is quick to compile and run


@functools.singledispatch
def kl(p: Components, q: Components) -> Array:
    """``KL(p || q)`` in lanes."""
    unsupported("KL divergence", p)


@kl.register
def bregman(p: ExponentialFamily, q: ExponentialFamily) -> Array:
    """The definition. The forms below equal it, and keep their digits in float32."""

    def one(p: ExponentialFamily, q: ExponentialFamily) -> Array:
        ours, theirs = p.natural(), q.natural()
        step = jax.tree.map(jnp.subtract, theirs, ours)
        value, slope = jax.jvp(p.log_partition, (ours,), (step,))
        return jnp.maximum(p.log_partition(theirs) - value - slope, 0)

    return per_component(one, p, q, lanes=np.broadcast_shapes(p.lanes, q.lanes))


kl.register(Product, summed(kl))


def _value(gap: Array, root: Array, whitener: Array) -> Array:
    return (logdet_gap(root, whitener) + squared_distance(whitener, gap)) / 2


@custom_jvp
def _gaussian_kl(gap: Array, p: Array, q: Array) -> Array:
    return gaussian_gap(gap, p, q) / 2


@functools.partial(_gaussian_kl.defjvp, symbolic_zeros=True)
def _gaussian_kl_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The closed-form gradient, several times quicker than going back through the factors."""
    (gap, p, q), (gap_change, p_change, q_change) = primals, tangents
    p_factors, q_factors = factorize(p), factorize(q)
    value, precision = _value(gap, p_factors.root, q_factors.whitener), q_factors.inverse
    pull, slope = matvec(precision, gap), jnp.zeros_like(value)
    if not isinstance(gap_change, SymbolicZero):
        slope += total(scaled_change(pull, gap_change))
    if not isinstance(p_change, SymbolicZero):
        slope += total(total(scaled_change(precision - p_factors.inverse, p_change))) / 2
    if not isinstance(q_change, SymbolicZero):
        bend = precision - gram(matmul(transpose(p_factors.root), precision)) - outer(pull, pull)
        slope += total(total(scaled_change(bend, q_change))) / 2
    return value, slope


@kl.register
def _(p: Gaussian, q: Gaussian) -> Array:
    return _gaussian_kl(minus(p.mean, q.mean), p.covariance, q.covariance)


def gains_by_entropy(members: Gaussian) -> bool:
    """Whether `cost_of_matches` saves more than its own kernels take."""
    d, lanes = len(members.mean), members.mean.shape[-1]
    return d > _MOST_IN_LANES or (d > 2 and lanes > 1)


def cost_of_matches(members: Gaussian, matches: Gaussian, groups: Groups) -> Array:
    """The weighted KL of Gaussians from their groups' moment matches, with no derivative.

    It is the entropy that matching adds. Where that cancels, each member is priced on its own.
    """
    n, axis, halves = len(groups.weights), groups.axis, groups.weights / 2
    is_large, both = len(members.mean) > _MOST_IN_LANES, [members.covariance, matches.covariance]
    if is_large:  # where a second elimination would take seconds to compile
        found = logdet_and_error(join(both, axis))
        ours, theirs = pick(found, slice(n), axis), pick(found, slice(n, None), axis)
    else:
        ours, theirs = map(logdet_and_error, both)
    (before, own_error), (after, error) = ours, groups.spread(theirs)
    gain = total(weighted(halves, after - before))
    is_accurate = total(weighted(halves, error + own_error)) <= epsilon(gain) ** (2 / 3) * gain

    def by_members() -> Array:
        q = groups.spread(matches)
        gap = large_matrices.gaussian_gap if is_large else gaussian_gap
        gaps = gap(members.mean - q.mean, members.covariance, q.covariance)
        return jnp.where(is_accurate, gain, total(weighted(halves, gaps)))

    return unless(is_accurate.all(), gain, by_members)


@kl.register
def _(p: DiagonalGaussian, q: DiagonalGaussian) -> Array:
    gap = p.mean - q.mean
    return total(log_gap(ratio(p.variance, q.variance)) + gap * ratio(gap, q.variance)) / 2


@kl.register
def _(p: Gamma, q: Gamma) -> Array:
    shapes = shape_divergence(p.concentration, q.concentration, 1)
    return shapes + q.concentration * log_gap(ratio(p.mean, q.mean))


@kl.register
def _(p: InverseWishart, q: InverseWishart) -> Array:
    misfit = logdet_gap(cholesky(harmonic_mean(q)), factorize(harmonic_mean(p)).whitener)
    return shape_divergence(p.df / 2, q.df / 2, len(p.scale)) + q.df / 2 * misfit


@kl.register
def _(p: Poisson, q: Poisson) -> Array:
    return p.rate * log_gap(ratio(q.rate, p.rate))


@kl.register
def _(p: Bernoulli, q: Bernoulli) -> Array:
    return outcome_divergence(outcomes(p), outcomes(q))
