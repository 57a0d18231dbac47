"""EM's steps for Gaussians, on differences from each component's own mean."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from ..families.gaussian import LOG_TWO_PI
from ..numerics.cholesky import factorize
from ..numerics.elementary import epsilon, log
from ..numerics.linalg import product
from ..numerics.types import UserTree
from ..numerics.xla.broadcasting import apart, minus, times
from ..numerics.xla.lanes import total
from ..numerics.xla.settings import custom_jvp
from .estimators import Estimator
from .spikes import DISTORTING, NEAR, central, is_spike, least_among

_ELEMENTWISE_LIMIT = 4  # beyond this dimension the library's matrix products are quicker
_GRAIN_SAMPLES, _GRAIN_STEPS = 512, 4  # that are looked at, and equal steps that show a grid
_OFF_PLANE = 0.03  # in deviations of the ridge; what lies nearer to a plane is on it, to rounding


def _offsets(mean: Array, x: Array) -> Array:
    return minus(x, mean[..., None])


def _batched(pattern: str, left: Array, right: Array) -> Array:
    return jnp.einsum(pattern, left, right, precision=lax.Precision.HIGHEST)


def _ridge(matrices: Array) -> float:
    """The share of its diagonal that keeps a singular scatter definite, however it was rounded."""
    return (16 + 2 * matrices.shape[-1]) * epsilon(matrices)


def _plus_diagonal(matrices: Array, values: Array) -> Array:
    return matrices + values[..., None] * jnp.eye(matrices.shape[-1], dtype=values.dtype)


def _whiteners(covariances: Array) -> Array:
    return jnp.moveaxis(factorize(covariances.T).whitener, -1, 0)


def _whitened(whitener: Array, offsets: Array) -> Array:
    return _batched("ijk,kjc->kic", whitener, offsets)


@custom_jvp
def _squared_distances(whitener: Array, mean: Array, x: Array) -> Array:
    """``[k, c]``, for whiteners in lanes, ``[d, d, k]``."""
    if len(x) > _ELEMENTWISE_LIMIT:
        return (_whitened(whitener, _offsets(mean, x)) ** 2).sum(1)
    offsets = x[:, None] - mean.T[..., None]
    return total(product(whitener[..., None], offsets[:, None])[:, 0] ** 2)


@functools.partial(_squared_distances.defjvp, symbolic_zeros=True)
def _squared_distances_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Backward, this is the sums of an M-step. JAX's own rule takes several times as long."""
    (whitener, mean, x), (whitener_change, mean_change, x_change) = primals, tangents
    offsets = _offsets(mean, x)
    white, changes = _whitened(whitener, offsets), []
    if not isinstance(whitener_change, SymbolicZero):
        changes.append(_whitened(whitener_change, offsets))
    if not isinstance(mean_change, SymbolicZero):
        shift = _whitened(whitener, mean_change[..., None])
        changes.append(-apart(jnp.broadcast_to(shift, white.shape)))
    if not isinstance(x_change, SymbolicZero):
        changes.append(_batched("ijk,jc->kic", whitener, x_change))
    return _squared_distances(*primals), 2 * apart(white * sum(changes)).sum(1)


class DiagonalEstimator(Estimator):
    """The spreads are the variances along the axes."""

    def faults(self, x: Array) -> dict[str, Array]:
        limits, width = jnp.finfo(x.dtype), (x.max(1) - x.min(1))[:, None]
        narrow = (x != x[:, :1]) & (width < math.sqrt(limits.tiny / limits.eps))
        wide = jnp.abs(x - x[:, :1]) > math.sqrt(limits.max) / 4
        return {f"it takes a variance outside {x.dtype}'s range": (narrow | wide).any(0)}

    def anchors(self, members: Array) -> UserTree:
        return self.family.unchecked(members, None)

    def densities(self, components: UserTree) -> Callable[[Array], Array]:
        precision = lax.rsqrt(components.variance)[..., None]
        constant = (LOG_TWO_PI + log(components.variance)).sum(-1, keepdims=True)
        return lambda x: (
            -(total(times(_offsets(components.mean, x), precision) ** 2, 1) + constant) / 2
        )

    def sums(self, anchors: UserTree, x: Array, responsibilities: Array) -> UserTree:
        offsets = _offsets(anchors.mean, x)
        weighted = times(responsibilities[:, None], offsets)
        return weighted.sum(-1), (weighted * offsets).sum(-1)

    def sample_spread(self, anchors: UserTree, means: UserTree) -> Array:
        return jnp.maximum(means[1] - means[0] ** 2, 0)

    def spread(self, components: UserTree) -> Array:
        return components.variance

    def extent(self, x: Array, shares: Array) -> Array:
        return (shares * (x - x[:, :1]) ** 2).sum(-1)

    def resolution(self, extent: Array) -> Array:
        # Near the origin a float resolves clusters far below the rounding of the whole range.
        return epsilon(extent) ** 3 * extent

    def grain(self, x: Array, given: Array) -> Array:
        """At a deviation of half the step, a comb of components is no likelier than a curve."""
        places = jnp.arange(_GRAIN_SAMPLES, dtype=given.dtype) * -(-given // _GRAIN_SAMPLES)
        gaps = jnp.diff(jnp.sort(x[:, jnp.where(places < given, places, 0)], 1))
        step = jnp.where(gaps > 0, gaps, jnp.inf).min(1, initial=jnp.inf)
        is_grid = ((gaps > 0) & (gaps < 1.01 * step[:, None])).sum(1) >= _GRAIN_STEPS
        return jnp.where(is_grid, step / 2, 0) ** 2

    def narrowest_spike(
        self, components: UserTree, live: Array, x: Array, shares: Array, floor: Array
    ) -> Array:
        variances = components.variance
        distorted = live[:, None] & (floor > DISTORTING * variances)

        def spreads(k: Array) -> Array:
            squares = (x - components.mean[k, :, None]) ** 2
            near = jnp.where((squares <= NEAR * variances[k, :, None]).all(0), shares, 0)
            real = is_spike(x != central(x, squares, near), near)
            return jnp.where(real & distorted[k], variances[k], jnp.inf)

        return least_among(distorted.any(1), spreads, floor)

    def estimate(self, anchors: UserTree, means: UserTree, shares: Array, floor: Array) -> UserTree:
        variance = self.sample_spread(anchors, means) + floor
        return self.family.unchecked(anchors.mean + means[0], variance)


class GaussianEstimator(DiagonalEstimator):
    def fewest_samples(self, x: Array) -> int:
        return 2 * len(x) + 6

    def free_parameters(self, components: UserTree) -> int:
        d = components.mean.shape[-1]
        return d + math.comb(d + 1, 2)

    def densities(self, components: UserTree) -> Callable[[Array], Array]:
        factors, d = factorize(components.covariance.T), components.mean.shape[-1]
        constant = (factors.logdet + d * LOG_TWO_PI)[:, None]
        return lambda x: -(_squared_distances(factors.whitener, components.mean, x) + constant) / 2

    def sums(self, anchors: UserTree, x: Array, responsibilities: Array) -> UserTree:
        offsets = _offsets(anchors.mean, x)
        weighted = times(responsibilities[:, None], offsets)
        return weighted.sum(-1), _batched("kic,kjc->kij", weighted, offsets)

    def sample_spread(self, anchors: UserTree, means: UserTree) -> Array:
        return super().sample_spread(anchors, (means[0], means[1].diagonal(0, 1, 2)))

    def narrowest_spike(
        self, components: UserTree, live: Array, x: Array, shares: Array, floor: Array
    ) -> Array:
        """A spike may lie askew, so each axis is judged by what the earlier ones leave unexplained.

        A whitener's row gives that residual, and says how much each axis's floor adds to it.
        """
        floored, variances = components.covariance, components.variance
        ridge = _ridge(floored) * variances
        bare = _plus_diagonal(_plus_diagonal(floored, -jnp.minimum(floor, variances)), ridge)
        wide, narrow = jnp.split(_whiteners(jnp.concatenate([floored, bare])), 2)
        distorted = live[:, None] & ((narrow**2 * floor).sum(-1) > DISTORTING)

        def spreads(k: Array) -> Array:
            offsets, precisions = x - components.mean[k, :, None], narrow[k] ** 2
            white, residuals = _batched("aij,jc->aic", jnp.stack([wide[k], narrow[k]]), offsets)
            near = jnp.where((white**2 <= NEAR).all(0), shares, 0)
            gaps = residuals - central(residuals, residuals**2, near)
            off_plane = gaps**2 > _OFF_PLANE**2 * (precisions * ridge[k]).sum(-1, keepdims=True)
            askew = bare[k].diagonal() * precisions.diagonal() > 2
            differs = (x != central(x, offsets**2, near)) & (off_plane | ~askew[:, None])
            real = is_spike(differs, near, askew * jnp.arange(len(x)))
            return 1 / jnp.where((real & distorted[k])[:, None], precisions, 0).max(0)

        return least_among(distorted.any(1), spreads, floor)

    def estimate(self, anchors: UserTree, means: UserTree, shares: Array, floor: Array) -> UserTree:
        shift, square = means
        scatter = square / 2 + square.mT / 2 - shift[:, None] * shift[..., None]
        covariance = _plus_diagonal(scatter, floor)
        # Rounding must not leave the covariance of collinear samples indefinite. The ridge fades
        # out as soon as the thinnest direction is resolved without it, so as not to widen that.
        ridge = _ridge(square) * square.diagonal(0, 1, 2)
        exposure = (_whiteners(lax.stop_gradient(covariance)) ** 2 * ridge[:, None]).sum((1, 2))
        needed = lax.stop_gradient(jnp.where(exposure < 1, jnp.maximum(2 - 1 / exposure, 0), 1))
        covariance = _plus_diagonal(covariance, needed[:, None] * ridge)
        return self.family.unchecked(anchors.mean + shift, covariance)
