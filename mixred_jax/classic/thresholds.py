"""The reducers in which the heaviest component takes in all that lie within its gate."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..divergences import KL, InLanes
from ..divergences.extents import keeping_means
from ..engine.arguments import require_at_most, setting, static_size
from ..engine.packing import usually_live
from ..engine.running import apply
from ..engine.screening import Screened
from ..families.parts import kinematics, require_kinematics
from ..mixture import Mixture
from ..numerics.groups import Groups
from ..numerics.types import Components
from ..numerics.xla.chunks import choose
from ..numerics.xla.lanes import expand, least_and_index, slots, take
from ..reduction.greedy.verbs import MAX_COMPONENTS
from ..reduction.pruning import among_best
from ..reduction.removal import shares_of
from ..reduction.results import REDUCTION_AXES, Reduction
from .common import from_owners, mahalanobis, require_gaussians, whitener_of


def _gather(weights: Array, within_gate: Callable[[Array], Array]) -> Array:
    """The owner of each slot, when the heaviest that is left keeps taking those within its gate."""

    def step(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        left, owners = carry
        leader = least_and_index(-left)[1]
        joins = (left > 0) & (within_gate(leader) | (slots(left) == leader))
        return jnp.where(joins, 0, left), jnp.where(joins, leader, owners)

    start = weights, jnp.full_like(weights, -1, jnp.int32)
    return lax.while_loop(lambda carry: (carry[0] > 0).any(), step, start)[1]


def salmond_clustering(mixture: Mixture, threshold: ArrayLike | None = None) -> Reduction:
    """Let the heaviest component take in its neighbours at once (Salmond, 1990; thesis 3.126).

    Args:
        mixture: Gaussian mixtures.
        threshold: A component joins if ``w_i w_c / (w_i + w_c)``, at a mass of 1, times its squared
            distance under the leader's covariance is below this. The default is 0.05 times the 1%
            quantile of chi-squared, which merges very little: it is 7.9e-6 in one dimension.

    Returns:
        A `Reduction` with the slots of ``mixture``, since the order is not controlled.

    Examples:
        >>> from mixred_jax import Gaussian
        >>> mixture = Mixture([0.2, 0.3, 0.5], Gaussian([[0.0], [0.5], [9.0]], [[1.0]]))
        >>> salmond_clustering(mixture, 0.1).labels.tolist()
        [0, 0, 1]
    """
    require_gaussians(mixture, "salmond_clustering")
    if threshold is None:
        from scipy.special import gammaincinv  # a tenth of a second, which few calls need

        threshold = 0.05 * 2 * gammaincinv(mixture.components.mean.shape[-1] / 2, 0.01)
    extras = [setting(threshold, "threshold")]
    return apply(_salmond, {"mixture": mixture}, extras, slot_axes=REDUCTION_AXES, sized_by=0)


def _salmond(mixture: Screened, threshold: Array) -> Reduction:
    def search(weights: Array, components: Components, threshold: Array) -> Array:
        shares, means, whiteners = shares_of(weights), components.mean, whitener_of(components)

        def within_gate(leader: Array) -> Array:
            share, mean, whitener = expand(take((shares, means, whiteners), leader), -2)
            distance = mahalanobis(whitener, means - mean)
            return shares * (share / (shares + share)) * distance < threshold

        return _gather(weights, within_gate)

    owners = choose(search, mixture.weights, mixture.floored, threshold)
    result = from_owners(mixture, owners, len(owners))
    return dataclasses.replace(result, ok=result.ok & (threshold >= 0))


def prune_merge_cap(
    mixture: Mixture,
    size: int,
    *,
    min_weight: ArrayLike = 1e-5,
    max_distance: ArrayLike = 4.0,
    keep_mass: bool = True,
) -> Reduction:
    """The heuristic of the GM-PHD filter (Vo and Ma, 2006): prune, merge within a gate, and cap.

    Args:
        mixture: Mixtures of Gaussians, or of components with one Gaussian part, such as GGIW. That
            part decides what merges, and extents keep a mean as in `tracking.reduce`.
        size: How many of the heaviest merged components to keep. Static.
        min_weight: Weights up to this are pruned first. The heaviest component always stays.
        max_distance: A component joins the heaviest one that is left if the squared distance of
            their means, under its own covariance, is at most this.
        keep_mass: Rescale the result to the original mass. The paper does not.

    Examples:
        >>> from mixred_jax import Gaussian
        >>> components = Gaussian([[0.0], [1.0], [5.0], [9.0]], [[1.0]])
        >>> prune_merge_cap(Mixture([0.5, 0.3, 1e-6, 0.9], components), 3).labels.tolist()
        [0, 0, -1, 1]
    """
    require_at_most(mixture, MAX_COMPONENTS, "prune_merge_cap")
    require_kinematics(mixture.components, "prune_merge_cap")
    size = static_size(size)
    return apply(
        _prune_merge_cap,
        {"mixture": mixture},
        [setting(min_weight, "min_weight"), setting(max_distance, "max_distance")],
        divergence=keeping_means(KL(), mixture.components),
        slot_axes=REDUCTION_AXES,
        usually_live=usually_live(size),
        size=size,
        keep_mass=bool(keep_mass),
    )


def _prune_merge_cap(
    mixture: Screened,
    min_weight: Array,
    max_distance: Array,
    *,
    size: int,
    wanted: Array | int,
    keep_mass: bool,
    divergence: InLanes,
) -> Reduction:
    room = wanted + jnp.zeros_like(mixture.ok, jnp.int32)
    operands = mixture.weights, kinematics(mixture.floored), min_weight, max_distance, room
    owners = choose(functools.partial(_capped_owners, size), *operands)
    result = from_owners(mixture, owners, size, keep_mass, divergence)
    return dataclasses.replace(result, ok=result.ok & (min_weight >= 0) & (max_distance >= 0))


def _capped_owners(
    size: int,
    weights: Array,
    components: Components,
    min_weight: Array,
    max_distance: Array,
    wanted: Array,
) -> Array:
    heaviest = slots(weights) == least_and_index(-weights)[1]
    weights = jnp.where((weights > min_weight.astype(weights.dtype)) | heaviest, weights, 0)
    means, whiteners = components.mean, whitener_of(components)

    def within_gate(leader: Array) -> Array:
        return mahalanobis(whiteners, means - expand(take(means, leader), -2)) <= max_distance

    owners = _gather(weights, within_gate)
    groups = Groups(weights, owners, len(weights))
    kept = among_best(groups.mass, size, groups.mass, wanted=wanted)
    return jnp.where(groups.spread(kept), owners, -1)
