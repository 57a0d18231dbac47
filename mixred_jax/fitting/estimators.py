"""What EM needs of each family: statistics that add up over chunks, and the estimate they give.

Components are ``[k, *event]``, as users hold them. A chunk of samples is in lanes, ``[*event, c]``,
and its responsibilities are ``[k, c]``. Statistics are taken about the current component, so they
keep their digits however far that lies from the origin.
"""

import abc
import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..families import ExponentialFamily, Family
from ..families.floors import is_asymmetric, is_resolved, typical
from ..numerics.cholesky import cholesky, factorize, inverse, logdet_gap
from ..numerics.elementary import epsilon, log, log_gap, ratio
from ..numerics.linalg import diagonal, symmetrized
from ..numerics.special import digamma_gap, shape_with_gap
from ..numerics.types import UserTree
from .spikes import DISTORTING, NEAR, central, is_spike, least_among

#: What is added to every spread, relative to the least among the starts and the spikes found.
FLOOR = 1e-6
_CUSHION = 0.01  # of the whole data's moments, for a family that has no spreads
_LOOSENESS = 0.1  # how far a start keeps from a rate or a probability of 0, which EM never leaves


def summed(responsibilities: Array, values: Array) -> Array:
    """``[k, ...]``, each component's weighted sum of ``values[..., c]``."""
    return jnp.einsum("kc,...c->k...", responsibilities, values, precision=lax.Precision.HIGHEST)


def usual_spread(spreads: Array, live: Array) -> Array:
    """The geometric mean of the positive ``spreads[k, ...]`` of live components, or else 0."""
    return typical(spreads.T[..., None], (live & (spreads.T > 0))[..., None])[..., 0, 0]


@dataclasses.dataclass(frozen=True)
class Estimator(abc.ABC):
    """The steps of EM for one family.

    A *spread* is what vanishes when a component collapses onto a point, such as a variance.
    """

    family: type[Family]

    def faults(self, x: Array) -> dict[str, Array]:
        """Each cause for refusing a finite sample, and where it applies."""
        return {}

    def features(self, x: Array) -> Array:
        """``[f, c]``, coordinates in which the samples of a component lie close together."""
        return x.reshape(-1, x.shape[-1])

    def free_parameters(self, components: UserTree) -> int:
        return components.numbers

    def anchors(self, members: Array) -> UserTree:
        """What `sums` and `estimate` need of components at the samples ``members[k, *event]``."""
        return None

    def densities(self, components: UserTree) -> Callable[[Array], Array]:
        """The function from a chunk to its log densities ``[k, c]``."""
        return lambda x: components[:, None].log_density(x.T)

    def sums(self, anchors: UserTree, x: Array, responsibilities: Array) -> UserTree:
        """The chunk's weighted statistics, with leaves ``[k, ...]``."""
        return summed(responsibilities, x)

    @abc.abstractmethod
    def estimate(self, anchors: UserTree, means: UserTree, shares: Array, floor: Array) -> UserTree:
        """The components with these mean statistics, and ``floor`` added to their spreads."""

    def sample_spread(self, anchors: UserTree, means: UserTree) -> Array:
        """The spreads ``[k, ...]`` that `estimate` would give without a floor."""
        return jnp.ones_like(jax.tree.leaves(means)[0], shape=len(jax.tree.leaves(means)[0]))

    def spread(self, components: UserTree) -> Array:
        return jnp.ones_like(jax.tree.leaves(components)[0], shape=components.batch_shape)

    def extent(self, x: Array, shares: Array) -> Array:
        """The unit of the spreads, from all the samples."""
        return jnp.ones_like(shares[0])

    def resolution(self, extent: Array) -> Array:
        """The spread below which nothing lowers the floor, which is then a few roundings wide."""
        return 1e7 * epsilon(extent) ** 2 * extent

    def floor(self, narrowest: Array, x: Array, shares: Array) -> Array:
        """The floor for components whose least spread is ``narrowest``."""
        extent = self.extent(x, shares)
        scale = jnp.where(extent > 0, jnp.maximum(narrowest, self.resolution(extent)), 1)
        return jnp.maximum(FLOOR * scale, jnp.finfo(x.dtype).tiny)

    def cushion(self, components: UserTree, live: Array) -> Array:
        """A floor so high that a component gains nothing by closing in on a few samples."""
        return usual_spread(self.spread(components), live)

    def fewest_samples(self, x: Array) -> int:
        """Below this many samples, a component's spread is not to be trusted."""
        return 8

    def grain(self, x: Array, given: Array) -> Array | float:
        """A floor that keeps a component from closing in on one value of rounded data."""
        return 0.0

    def narrowest_spike(
        self, components: UserTree, live: Array, x: Array, shares: Array, floor: Array
    ) -> Array:
        """The least spread that ``floor`` distorts and that is no collapse, or else infinity."""
        return floor + jnp.inf

    def loosened(self, components: UserTree) -> UserTree:
        """Estimates from a hard partition, as a start that EM can move away from."""
        return components


class _CountEstimator(Estimator):
    """The floor keeps a rate from 0, and must not hide events that are rarer than it is."""

    def cushion(self, components: UserTree, live: Array) -> Array:
        return jnp.zeros((), components.dtype)  # a chance is at most 1, so nothing collapses

    def rarity(self, x: Array, shares: Array) -> Array:
        return (shares * x).sum()

    def narrowest_spike(
        self, components: UserTree, live: Array, x: Array, shares: Array, floor: Array
    ) -> Array:
        rate = self.rarity(x, shares)
        return jnp.where((rate > 0) & (floor > DISTORTING * rate), rate, jnp.inf)


class PoissonEstimator(_CountEstimator):
    def faults(self, x: Array) -> dict[str, Array]:
        return {"it is not a count, as Poisson needs": (x < 0) | (x != jnp.floor(x))}

    def features(self, x: Array) -> Array:
        return jnp.sqrt(x)[None]

    def estimate(self, anchors: UserTree, means: Array, shares: Array, floor: Array) -> UserTree:
        return self.family.unchecked(jnp.maximum(means, floor))

    def loosened(self, components: UserTree) -> UserTree:
        return self.family.unchecked(jnp.maximum(components.rate, _LOOSENESS))


class BernoulliEstimator(_CountEstimator):
    def faults(self, x: Array) -> dict[str, Array]:
        return {"it is neither 0 nor 1, as Bernoulli needs": (x != 0) & (x != 1)}

    def rarity(self, x: Array, shares: Array) -> Array:
        return jnp.minimum((shares * x).sum(), (shares * (1 - x)).sum())

    def estimate(self, anchors: UserTree, means: Array, shares: Array, floor: Array) -> UserTree:
        return self.family.unchecked(jnp.clip(means, floor, 1 - jnp.maximum(floor, epsilon(means))))

    def loosened(self, components: UserTree) -> UserTree:
        return self.family.unchecked(jnp.clip(components.probability, _LOOSENESS, 1 - _LOOSENESS))


class _ShapeEstimator(Estimator):
    """A family whose one spread is the mean of its samples' `gaps`, and sets its shape."""

    @abc.abstractmethod
    def gaps(self, components: UserTree, x: Array) -> Array:
        """``[k, c]``, how far each sample lies from each component's center."""

    def narrowest_spike(
        self, components: UserTree, live: Array, x: Array, shares: Array, floor: Array
    ) -> Array:
        spread, entries = self.spread(components), x.reshape(-1, len(shares))

        def spreads(k: Array) -> Array:
            (gaps,) = self.gaps(jax.tree.map(lambda leaf: leaf[k, None], components), x)
            near = jnp.where(gaps <= NEAR * spread[k], shares, 0)
            center = central(entries, gaps, near)
            # Values that are equal but for the rounding of earlier arithmetic are one value.
            differs = jnp.abs(entries - center) > epsilon(x) ** 0.8 * jnp.abs(center).max()
            real = is_spike(differs.any(0), near)
            return jnp.where(real, spread[k], jnp.inf)

        return least_among(live & (floor > DISTORTING * spread), spreads, floor)


class GammaEstimator(_ShapeEstimator):
    """The spread is the log of the mean less the mean of the log."""

    def faults(self, x: Array) -> dict[str, Array]:
        return {"it is not positive, as Gamma needs": x <= 0}

    def features(self, x: Array) -> Array:
        return log(x)[None]

    def anchors(self, members: Array) -> UserTree:
        return self.family.unchecked(members, jnp.ones_like(members))

    def gaps(self, components: UserTree, x: Array) -> Array:
        return log_gap(x / components.mean[:, None])

    def sums(self, anchors: UserTree, x: Array, responsibilities: Array) -> UserTree:
        relative = x / anchors.mean[:, None]
        statistics = relative, self.gaps(anchors, x), relative - 1
        return tuple((responsibilities * y).sum(-1) for y in statistics)

    def sample_spread(self, anchors: UserTree, means: UserTree) -> Array:
        return jnp.maximum(means[1] - log_gap(means[0]), 0)

    def spread(self, components: UserTree) -> Array:
        return digamma_gap(components.concentration, 1)

    def estimate(self, anchors: UserTree, means: UserTree, shares: Array, floor: Array) -> UserTree:
        shape = shape_with_gap(self.sample_spread(anchors, means) + floor, 1)
        # A long sum of ratios near 1 rounds by enough to keep a spike from settling.
        growth = jnp.where(jnp.abs(means[2]) < 0.5, 1 + means[2], means[0])
        return self.family.unchecked(shape, shape / (anchors.mean * growth))


class InverseWishartEstimator(_ShapeEstimator):
    """The spread is the samples' mean `logdet_gap` from their harmonic mean."""

    def faults(self, x: Array) -> dict[str, Array]:
        return {
            "it is not symmetric": is_asymmetric(x, diagonal(x)),
            "it is not positive definite": ~is_resolved(symmetrized(x)),
        }

    def features(self, x: Array) -> Array:
        deviations = jnp.sqrt(diagonal(x))
        rows, columns = jnp.triu_indices(len(x), 1)
        correlations = x[rows, columns] / deviations[rows] / deviations[columns]
        return jnp.concatenate([log(deviations), correlations])

    def free_parameters(self, components: UserTree) -> int:
        return 1 + math.comb(components.scale.shape[-1] + 1, 2)

    def anchors(self, members: Array) -> UserTree:
        return self.family.unchecked(jnp.ones_like(members[:, 0, 0]), members)

    def gaps(self, components: UserTree, x: Array) -> Array:
        root = cholesky(components.scale.T / components.df)
        return logdet_gap(root[..., None], factorize(symmetrized(x)).whitener[:, :, None])

    def sums(self, anchors: UserTree, x: Array, responsibilities: Array) -> UserTree:
        gaps = (responsibilities * self.gaps(anchors, x)).sum(-1)
        return summed(responsibilities, inverse(symmetrized(x))), gaps

    def sample_spread(self, anchors: UserTree, means: UserTree) -> Array:
        root = cholesky(anchors.scale.T / anchors.df)
        moved = logdet_gap(root, factorize(inverse(means[0].T)).whitener)
        return jnp.maximum(means[1] - moved, 0)

    def spread(self, components: UserTree) -> Array:
        return digamma_gap(components.df / 2, components.scale.shape[-1])

    def estimate(self, anchors: UserTree, means: UserTree, shares: Array, floor: Array) -> UserTree:
        df = 2 * shape_with_gap(self.sample_spread(anchors, means) + floor, means[0].shape[-1])
        return self.family.unchecked(df, (df * inverse(means[0].T)).T)


class ExponentialEstimator(Estimator):
    """A family of the user's own, whose guard is a trace of the whole data in each component."""

    family: type[ExponentialFamily]

    def floor(self, narrowest: Array, x: Array, shares: Array) -> Array:
        return jnp.zeros_like(shares[0])

    def cushion(self, components: UserTree, live: Array) -> Array:
        return jnp.full((), _CUSHION, components.dtype)

    def _statistics(self, x: Array) -> UserTree:
        return jax.tree.map(lambda t: jnp.moveaxis(t, 0, -1), jax.vmap(self.family.statistics)(x.T))

    def faults(self, x: Array) -> dict[str, Array]:
        base = jax.vmap(self.family.log_base_measure)(x.T)
        inside = jnp.isfinite(self.features(x)).all(0) & jnp.isfinite(base)
        return {f"it is outside {self.family.__name__}'s support": ~inside}

    def features(self, x: Array) -> Array:
        statistics = jax.tree.leaves(self._statistics(x))
        return jnp.concatenate([t.reshape(-1, x.shape[-1]) for t in statistics])

    def sums(self, anchors: UserTree, x: Array, responsibilities: Array) -> UserTree:
        return jax.tree.map(lambda t: summed(responsibilities, t), self._statistics(x))

    def estimate(self, anchors: UserTree, means: UserTree, shares: Array, floor: Array) -> UserTree:
        # The guard outweighs the rounding of the moments, so it shrinks where all of them do.
        leaves = jax.tree.leaves(lax.stop_gradient(means))
        moments = jnp.concatenate([x.reshape(len(x), -1) for x in leaves], 1)
        # The whole data's moments are the same at every step, so the guard can settle.
        sizes, usual = jnp.abs(moments), jnp.abs((lax.stop_gradient(shares * moments.T)).sum(1))
        trace = epsilon(sizes) ** 0.75 * jnp.clip(ratio(sizes, usual).max(1), epsilon(sizes), 1)
        trace = jnp.maximum(trace, floor)

        def guarded(mean: Array) -> Array:
            return mean + (trace * ((shares * mean.T).T.sum(0) - mean).T).T

        return jax.vmap(self.family.from_moments)(jax.tree.map(guarded, means))
