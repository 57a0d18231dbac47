"""Merge rules: all that the greedy loops know of families and divergences."""

import abc
import functools
import operator
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...divergences import KL, InLanes, ReverseKL, SquaredWasserstein, bures
from ...engine.protocols import Weighted
from ...families import DiagonalGaussian, Family, Gaussian, Product
from ...families.floors import typical
from ...families.operations import blend
from ...numerics.cholesky import (
    LANES_LIMIT,
    Pivots,
    log_volume,
    logdet_and_error,
    pivots_and_distance,
)
from ...numerics.elementary import (
    epsilon,
    interpolated,
    larger,
    power_of_two_below,
    split,
)
from ...numerics.groups import Groups
from ...numerics.large_matrices import pivot_blocks
from ...numerics.linalg import Triangle, diagonal, outer
from ...numerics.types import Components, LaneTree
from ...numerics.xla.device import fenced, on_cpu
from ...numerics.xla.lanes import greatest, least, total

_BLOCK = 4  # axes that a lower bound takes together; more make it tighter, and dearer


@dataclass(frozen=True)
class MergeRule(abc.ABC):
    """How to price and merge pairs, in lanes. Both must broadcast over any trailing axes.

    Attributes:
        operations: Roughly the arithmetic that one `cost` takes.
        numbers: Roughly how many numbers one `cost` holds in memory at once.
        elementary: Whether `cost` is plain arithmetic without loops or library calls, so that it
            fuses into one kernel and is quick to compile.
    """

    operations: int
    numbers: int
    elementary: bool = field(default=False, kw_only=True)

    def pack(self, weights: Array, components: Components) -> LaneTree:
        """The items that the loop holds, with leaves ``[..., n, lanes]``."""
        return components

    def log_unit(self, items: LaneTree) -> Array | float:
        """The log of the unit, one for each lane, in which `cost` is given."""
        return 0.0

    @abc.abstractmethod
    def cost(self, p: Weighted, q: Weighted) -> Array:
        """What merging costs: symmetric, not negative, and proportional to the weights."""

    @abc.abstractmethod
    def merge(self, p: Weighted, q: Weighted) -> LaneTree:
        """The item that replaces two."""

    def outline(self, items: LaneTree) -> LaneTree:
        """The few numbers that `bound` needs of large items."""
        return ()

    def bound(self, p: Weighted, q: Weighted) -> Array:
        """A lower bound on `cost`, from outlines. The nearer it is, the fewer pairs are priced."""
        return jnp.zeros_like(p.weight + q.weight)


@dataclass(frozen=True)
class BarycenterRule(MergeRule):
    """The rule for any divergence: a pair costs what its barycenter does."""

    divergence: InLanes

    def pack(self, weights: Array, components: Components) -> tuple[Components, Array | None]:
        log_unit = self.divergence.log_unit(components, Groups(weights))
        return components, None if log_unit is None else log_unit + jnp.zeros_like(weights)

    def log_unit(self, items: tuple[Components, Array | None]) -> Array | float:
        return 0.0 if items[1] is None else items[1][0]

    def cost(self, p: Weighted, q: Weighted) -> Array:
        return self.divergence.pair_bound(part(p, 0), part(q, 0), p.item[1])

    def merge(self, p: Weighted, q: Weighted) -> tuple[Components, Array | None]:
        return self.divergence.merged(part(p, 0), part(q, 0)).components, p.item[1]


class WassersteinRule(MergeRule):
    """`SquaredWasserstein` between Gaussians of a few dimensions."""

    def pack(self, weights: Array, components: Gaussian) -> bures.Prepared:
        return bures.prepared(components)

    def cost(self, p: Weighted, q: Weighted) -> Array:
        distance = bures.quick_distance(p.item, q.item, (p.weight > 0) & (q.weight > 0))
        return p.weight * _shares(p, q)[1] * distance

    def merge(self, p: Weighted, q: Weighted) -> bures.Prepared:
        return bures.prepared(SquaredWasserstein().merged(part(p, 0), part(q, 0)).components)


@dataclass(frozen=True)
class ProductRule(MergeRule):
    """For a divergence that adds over factors: each factor under its own fastest rule."""

    rules: tuple[MergeRule, ...]

    def pack(self, weights: Array, components: Product) -> tuple:
        pairs = zip(self.rules, components.factors, strict=True)
        return tuple(rule.pack(weights, factor) for rule, factor in pairs)

    def cost(self, p: Weighted, q: Weighted) -> Array:
        costs = (rule.cost(part(p, k), part(q, k)) for k, rule in enumerate(self.rules))
        return functools.reduce(operator.add, costs)

    def merge(self, p: Weighted, q: Weighted) -> tuple:
        return tuple(rule.merge(part(p, k), part(q, k)) for k, rule in enumerate(self.rules))


def part(whole: Weighted, index: int) -> Weighted:
    return Weighted(whole.weight, whole.item[index])


class _Moments(NamedTuple):
    mean: Array
    spread: Array | Triangle  # a covariance, or variances
    logdet: Array
    error: Array  # how far rounding can move the log-determinant


def _in_own_units(mean: Array, variance: Array) -> tuple[Array, Array]:
    """The means near the origin and in units of the typical deviation, and 1 / that deviation.

    Neither step rounds: the unit is a power of two, and no mean moves away from zero.
    """
    fixed, variance = lax.stop_gradient((mean, variance))
    origin = jnp.clip(0, least(fixed, -2), greatest(fixed, -2))[..., None, :]
    scale = 1 / power_of_two_below(jnp.sqrt(2 * typical(variance, variance > 0)))
    return (mean - origin) * scale, scale


def _shares(p: Weighted, q: Weighted) -> tuple[Array, Array]:
    return split(p.weight, q.weight)


def _cost(p: Weighted, q: Weighted, rise: Array, separation: Array) -> Array:
    """The cost of a rise in log-determinant, of which the means cause ``separation``.

    When one weight is far below the other, the rise in log-determinant is lost in rounding, while
    the separation is still exact. It then stands in, so a light component joins its nearest.
    """
    noise = _noise(p, q)
    slight = jnp.where(noise < separation, noise, separation)
    return (p.weight + q.weight) / 2 * jnp.where(rise > noise, rise, slight)


def _noise(p: Weighted, q: Weighted) -> Array:
    return 2 * larger(p.item.error, q.item.error)


def _moments(mean: Array, covariance: Array | Triangle) -> _Moments:
    logdet, error = logdet_and_error(covariance)
    if isinstance(covariance, Array) and on_cpu() and len(mean) <= LANES_LIMIT:
        covariance = fenced(Triangle.of)(covariance)
    return _Moments(mean, covariance, logdet, error)


class _Outline(NamedTuple):
    mean: Array
    blocks: Array  # the pivots of an elimination by blocks
    ceiling: Array  # the diagonal of a matrix that is no less than the covariance
    logdet: Array
    error: Array


class GaussianRule(MergeRule):
    """KL between Gaussians: one elimination and one logarithm for each pair."""

    def pack(self, weights: Array, components: Gaussian) -> _Moments:
        mean, scale = _in_own_units(components.mean, diagonal(components.covariance))
        return _moments(mean, components.covariance * scale * scale[:, None])

    def _blend(self, p: Weighted, q: Weighted) -> tuple[Array, Array]:
        """The shares of the two covariances in the matrix whose determinant sets the cost."""
        return _shares(p, q)

    def _log_volume(self, found: Pivots, separation: Array) -> Array:
        return log_volume(found, 1 + separation)

    def cost(self, p: Weighted, q: Weighted) -> Array:
        # The gap's outer product stays out of the elimination, where it would swamp the rest.
        (s, t), a, b = self._blend(p, q), p.item, q.item
        found, distance = pivots_and_distance(
            lambda index: s * a.spread[index] + t * b.spread[index], len(a.mean), a.mean - b.mean
        )
        separation = s * t * distance
        rise = self._log_volume(found, separation) - (s * a.logdet + t * b.logdet)
        return _cost(p, q, rise, separation)

    def merge(self, p: Weighted, q: Weighted) -> _Moments:
        (s, t), a, b = _shares(p, q), p.item, q.item
        gap, within = b.mean - a.mean, jax.tree.map(lambda x, y: s * x + t * y, a.spread, b.spread)
        if isinstance(within, Triangle):
            covariance = within.plus_outer(s * gap, t * gap)
        else:
            covariance = within + outer(s * gap, t * gap)
        return _moments(interpolated(a.mean, b.mean, s, t), covariance)

    def outline(self, items: _Moments) -> _Outline:
        covariance = items.spread[...]
        variance = diagonal(covariance)
        scale = lax.rsqrt(variance)
        # No eigenvalue of the correlations exceeds their Frobenius norm.
        norm = jnp.sqrt(total(total((covariance * scale * scale[:, None]) ** 2)))
        blocks = pivot_blocks(covariance, _BLOCK)
        return _Outline(items.mean, blocks, norm * variance, items.logdet, items.error)

    def bound(self, p: Weighted, q: Weighted) -> Array:
        # A pivot is a Schur complement, which is concave, so a blend's is above the blend of two.
        (s, t), a, b = self._blend(p, q), p.item, q.item
        separation = s * t * total((a.mean - b.mean) ** 2 / (s * a.ceiling + t * b.ceiling))
        found, _ = pivots_and_distance(lambda at: s * a.blocks[at] + t * b.blocks[at], _BLOCK)
        after = total(log_volume(found)) + self._log_volume([jnp.ones_like(s)], separation)
        return _cost(p, q, after - (s * a.logdet + t * b.logdet) - 2 * _noise(p, q), separation)


class ReverseGaussianRule(GaussianRule):
    """Reverse KL between Gaussians, whose bound is a Chernoff divergence at the weights' ratio."""

    def _blend(self, p: Weighted, q: Weighted) -> tuple[Array, Array]:
        return _shares(q, p)

    def _log_volume(self, found: Pivots, separation: Array) -> Array:
        return log_volume(found) + separation

    def merge(self, p: Weighted, q: Weighted) -> _Moments:
        a, b = (Gaussian.unchecked(x.item.mean, x.item.spread[...]) for x in (p, q))
        merged = blend(a, b, *_shares(p, q)).component
        return _moments(merged.mean, merged.covariance)


def _log_volume(variances: Array) -> Array:
    return log_volume(list(variances) if len(variances) <= 16 else variances)


def _diagonal_moments(mean: Array, variance: Array) -> _Moments:
    logdet = _log_volume(variance)
    error = epsilon(logdet) * (len(mean) + jnp.abs(lax.stop_gradient(logdet)))
    return _Moments(mean, variance, logdet, error)


class DiagonalRule(MergeRule):
    """KL between diagonal Gaussians."""

    def pack(self, weights: Array, components: DiagonalGaussian) -> _Moments:
        mean, scale = _in_own_units(components.mean, components.variance)
        variance = components.variance * scale * scale
        return _diagonal_moments(mean, variance)

    def _parts(self, p: Weighted, q: Weighted) -> tuple[Array, Array]:
        """The merged variances within the two components, and between them."""
        (s, t), gap = _shares(p, q), p.item.mean - q.item.mean
        return s * p.item.spread + t * q.item.spread, s * gap * (t * gap)

    def cost(self, p: Weighted, q: Weighted) -> Array:
        (s, t), (within, between) = _shares(p, q), self._parts(p, q)
        before = s * p.item.logdet + t * q.item.logdet
        return _cost(p, q, _log_volume(within + between) - before, total(between / within))

    def merge(self, p: Weighted, q: Weighted) -> _Moments:
        variance = fenced(jnp.add)(*self._parts(p, q))
        mean = interpolated(p.item.mean, q.item.mean, *_shares(p, q))
        return _diagonal_moments(mean, variance)


class _LineRule(DiagonalRule):
    """KL between Gaussians of one dimension, where one factor serves in place of two."""

    def pack(self, weights: Array, components: Gaussian) -> _Moments:  # type: ignore[override]
        diagonal = DiagonalGaussian.unchecked(components.mean, components.covariance[0])
        return super().pack(weights, diagonal)


def merge_rule(divergence: InLanes, components: Family) -> MergeRule:
    """The fastest rule that is exact for a divergence on components in the users' layout."""
    forward, reverse, numbers = (
        type(divergence) is KL,
        type(divergence) is ReverseKL,
        components.numbers,
    )
    if (forward or reverse) and isinstance(components, Product):
        rules = tuple(merge_rule(divergence, factor) for factor in components.factors)
        return ProductRule(sum(r.operations for r in rules), sum(r.numbers for r in rules), rules)
    if forward and isinstance(components, Gaussian) and components.mean.shape[-1] == 1:
        return _LineRule(40, 3 * numbers, elementary=True)
    if (forward or reverse) and isinstance(components, Gaussian):
        d, kind = components.mean.shape[-1], GaussianRule if forward else ReverseGaussianRule
        held = (3 if d <= 16 else 12) * numbers  # a large elimination writes its matrices out
        return kind(40 + 3 * d * d + d**3 // 3, held, elementary=forward or d <= 16)
    if forward and isinstance(components, DiagonalGaussian):
        return DiagonalRule(40 + 8 * numbers, 3 * numbers, elementary=True)
    is_small = isinstance(components, Gaussian) and components.mean.shape[-1] in bures.DIMENSIONS
    if type(divergence) is SquaredWasserstein and is_small:
        return WassersteinRule(divergence.operations(components), 8 * numbers)
    return BarycenterRule(divergence.operations(components), 16 * numbers, divergence)
