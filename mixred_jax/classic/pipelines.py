"""The methods that chain a reducer and refiners."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array, lax

from ..compare.transport.verbs import relaxed_transport
from ..divergences import KL
from ..divergences.overlap import log_likeness
from ..engine.arguments import Batched, static_size
from ..engine.protocols import Weighted
from ..engine.rounding import on_host_if_small
from ..engine.running import apply
from ..engine.screening import Screened
from ..families.operations import match_moments
from ..mixture import Mixture
from ..numerics.groups import Groups
from ..numerics.types import Components
from ..numerics.xla.chunks import choose
from ..numerics.xla.lanes import least_and_index, slots, take, total, window
from ..numerics.xla.settings import own_settings
from ..reduction.refine.clusters import from_partition, log_weights
from ..reduction.refine.density import MOST_EVALUATIONS, Target, products
from ..reduction.removal import least_live
from ..reduction.results import REDUCTION_AXES, Reduction
from .common import matched, require_gaussians
from .ise_descent import ise_gradient
from .ise_weighting import MAX_WEIGHTS, ise_weights
from .lightest import enhanced_west
from .pair_criteria import runnalls

#: The most components that `gmrc` takes. Its sweep grows as their square times the size.
MAX_COMPONENTS = 4096


def cowa(mixture: Mixture, size: int) -> Reduction:
    """`enhanced_west`, then `ise_weights` (Chen, Chang and Smith, 2010). The size is up to 1,024.

    Examples:
        >>> from mixred_jax import Gaussian
        >>> mixture = Mixture([0.2, 0.3, 0.5], Gaussian([[0.0], [0.5], [9.0]], [[1.0]]))
        >>> cowa(mixture, 2).labels.tolist()
        [0, 0, 1]
    """
    require_gaussians(mixture, "cowa")
    size = static_size(size, "The size of cowa", MAX_WEIGHTS)
    return ise_weights(mixture, enhanced_west(mixture, size).mixture)


@own_settings()
def gmrc(mixture: Mixture, size: int, *, max_iterations: int = MOST_EVALUATIONS) -> Reduction:
    """Gaussian mixture reduction via clustering (Schieferdecker and Huber, 2009).

    The stages are `runnalls`, one pass of `refine`, one sweep in which each component moves to the
    cluster that gives the least `NISE`, `ise_gradient` and `ise_weights`.

    Args:
        mixture: Mixtures of up to 4,096 Gaussians.
        size: The slots of the result, at most 1,024. Static.
        max_iterations: For `ise_gradient`. Static.

    Examples:
        >>> from mixred_jax import Gaussian
        >>> mixture = Mixture([0.2, 0.3, 0.5], Gaussian([[0.0], [0.5], [9.0]], [[1.0]]))
        >>> gmrc(mixture, 2).labels.tolist()
        [0, 0, 1]
    """
    require_gaussians(mixture, "gmrc", MAX_COMPONENTS)
    size = static_size(size, "The size of gmrc", MAX_WEIGHTS)
    labels = _fullest(relaxed_transport(mixture, runnalls(mixture, size).mixture).plan)
    descent = ise_gradient(
        mixture, swept(mixture, labels, size).mixture, max_iterations=max_iterations
    )
    result = ise_weights(mixture, descent.mixture)
    return dataclasses.replace(result, converged=result.converged & descent.converged)


@on_host_if_small
def _fullest(plan: Array) -> Array:
    return plan.argmax(-1)


def swept(mixture: Mixture, labels: Array, size: int) -> Reduction:
    """The third stage of `gmrc`, which empties no cluster."""
    return apply(
        _swept,
        {"mixture": mixture},
        [Batched(labels, labels.shape[:-1], per_slot=True)],
        slot_axes=REDUCTION_AXES,
        passes=3 * size,
        holds=lambda n: 2 * n * size * mixture.components.numbers,
        size=size,
    )


def _swept(mixture: Screened, labels: Array, size: int, wanted: Array | int) -> Reduction:
    """The labels leave no more than ``wanted`` clusters."""
    search = functools.partial(_sweep, size)
    labels = choose(search, mixture.weights, mixture.floored, labels.astype(jnp.int32))
    return from_partition(mixture, labels, size, KL(), None)


def _sweep(size: int, weights: Array, components: Components, labels: Array) -> Array:
    whole, log_unit, _ = Target.of(weights, components)
    apart = ~jnp.eye(size, dtype=bool)[..., None]

    def step(i: Array, labels: Array) -> Array:
        one, is_own = window(whole, i, 1), slots(labels) == i
        groups = Groups(jnp.where(is_own, 0, whole.weight), labels, size)
        # Candidate k has the k-th of `grown`, and of `rest` all the others.
        rest = Weighted(groups.mass, match_moments(components, groups))
        grown = Weighted(rest.weight + one.weight, matched(rest, one))
        before, after = (total(products(whole, x, log_unit), 1) for x in (rest, grown))
        cross = total(before) - before + after

        among = products(rest, rest, log_unit)
        beside = products(rest, grown, log_unit)
        shift = jnp.where(apart, 2 * (beside - among), -among)
        square = log_likeness(grown.item, grown.item) + 2 * log_weights(grown.weight) - log_unit
        own = total(total(among)) + total(shift, 1) + jnp.exp(square)

        best = least_and_index(least_live(1 - 2 * cross / (1 + own), rest.weight > 0))[1]
        may_leave = (take(rest.weight, labels) > 0) & (weights > 0)
        return jnp.where(is_own & may_leave, best, labels)

    return lax.fori_loop(jnp.int32(0), jnp.int32(len(labels)), step, jnp.maximum(labels, 0))
