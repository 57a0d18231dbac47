"""The best single density: the component that is nearest to a mixture as a whole."""

from typing import cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtr, ndtri

from ..divergences import ISE, KL, Divergence, InLanes, SquaredWasserstein
from ..divergences.base import Barycenter, Centers
from ..divergences.chernoff import ChernoffFamily
from ..divergences.circular import takes_angles
from ..divergences.iterated import Problem, Restarts, limits, search
from ..divergences.likeness import Likeness
from ..divergences.overlap import log_likeness
from ..engine.arguments import require_at_most, require_divergence, require_mixture
from ..engine.protocols import Weighted
from ..engine.running import apply
from ..engine.screening import Screened
from ..engine.units import Quantity, Scaled
from ..families.operations import match_moments, rebuilt
from ..mixture import Mixture
from ..numerics.elementary import log_weighted_sum
from ..numerics.groups import Groups
from ..numerics.types import Components, UserTree
from ..numerics.xla.lanes import flip, join, pick
from .closed_form import log_mixture_likeness
from .integrands import (
    MAX_INTEGRATED,
    SAMPLES,
    integration_nodes,
    is_univariate_gaussian,
    jeffreys_integrand,
    reverse_share,
)
from .sampling import log_densities


def _integrated(mixture: Weighted, nodes: tuple[UserTree, Array], divergence: InLanes) -> Problem:
    """The divergence between the two densities as distributions on the nodes."""
    x, log_volume = nodes

    def on_nodes(logs: Array) -> Array:
        logs = jnp.where(log_volume > -jnp.inf, logs + log_volume, -jnp.inf)
        return logs - log_weighted_sum(jnp.ones_like(logs), logs, -1)[:, None]

    log_p = on_nodes(jax.vmap(log_densities)(flip(mixture), x))

    def objective(q: Components) -> Array:
        log_q = on_nodes(flip(q).log_density(x))
        if (alpha := reverse_share(divergence)) is not None:
            return jeffreys_integrand(log_p, log_q, alpha).sum(-1)[None]
        assert isinstance(divergence, ChernoffFamily)
        logs = divergence.alpha * log_p + (1 - divergence.alpha) * log_q
        return divergence.from_log_coefficient(log_weighted_sum(jnp.ones_like(logs), logs, -1))[
            None
        ]

    return Problem(objective)


def _likenesses(mixture: Weighted, own: Array, q: Components) -> tuple[Array, Array, Array]:
    cross = log_weighted_sum(mixture.weight, log_likeness(mixture.item, q), 0)
    return own, cross, log_likeness(q, q)


def _by_likeness(mixture: Weighted, divergence: Likeness) -> Problem:
    own = log_mixture_likeness(mixture, mixture)
    log_unit = divergence.log_unit(mixture.item, Groups(mixture.weight))
    return Problem(lambda q: divergence.from_likenesses(*_likenesses(mixture, own, q), log_unit))


def _by_quantiles(
    mixture: Weighted, nodes: tuple[UserTree, Array], matched: Components
) -> tuple[Components, Array]:
    """The deviation is the integral of the normal density at the mixture's normal scores."""

    def deviation(mixture: Weighted, x: Array, log_volume: Array) -> Array:
        def height(point: Array) -> Array:
            scores = (point - mixture.item.mean[:, 0]) * lax.rsqrt(mixture.item.variance[:, 0])
            tail = jnp.minimum(*((mixture.weight * ndtr(z)).sum() for z in (scores, -scores)))
            return jax.scipy.stats.norm.pdf(ndtri(jnp.clip(tail, 1e-30, 0.5)))

        return (lax.map(height, x, batch_size=256) * jnp.exp(log_volume)).sum()

    variance = jax.vmap(deviation)(flip(mixture), *nodes) ** 2
    spread = jax.tree.leaves(matched)[1]
    cost = jnp.maximum(spread.reshape(1, -1) - variance, 0)
    return rebuilt(matched, matched.mean, variance.reshape(spread.shape)), cost


def _best(mixture: Weighted, groups: Groups, divergence: InLanes) -> tuple[Centers, Quantity]:
    until, restarts = limits(groups.mass, for_cost=False), Restarts(mixture.item, groups)
    if isinstance(divergence, Likeness):
        if isinstance(divergence, ISE):  # its cost differs from the barycenter's by a constant
            best = divergence.centers(mixture.item, groups)
        else:
            start = divergence.first_start(mixture.item, groups)
            best = search(
                lambda x: _by_likeness(x, divergence),
                mixture,
                start,
                until,
                restarts,
            )
        own = log_mixture_likeness(mixture, mixture)
        return best, divergence.of_likenesses(*_likenesses(mixture, own, best.components))

    matched, exact = match_moments(mixture.item, groups), jnp.ones_like(groups.mass, bool)
    pool = join([mixture, Weighted(jnp.ones_like(groups.mass), matched)], -2)
    nodes = jax.vmap(integration_nodes)(flip(lax.stop_gradient(pool)))
    if isinstance(divergence, SquaredWasserstein):
        center, cost = _by_quantiles(mixture, nodes, matched)
        return Centers(center, exact), cost
    best = Centers(matched, exact)
    if reverse_share(divergence) != 0:
        best = search(
            lambda x: _integrated(x, nodes, divergence), mixture, matched, until, restarts
        )
    return best, _integrated(mixture, nodes, divergence).objective(best.components)


def _best_single(mixture: Screened, divergence: InLanes) -> Barycenter:
    groups = Groups(mixture.weights)
    empty = groups.mass == 0
    shares = jnp.where(empty, 1 / len(mixture.weights), groups.shares)
    (center, converged), cost = _best(Weighted(shares, mixture.floored), Groups(shares), divergence)
    component = pick(divergence.outputs(mixture, center, groups), 0, -2)
    value = jnp.where(empty, 0, groups.mass * (cost.value if isinstance(cost, Scaled) else cost))[0]
    whole = Scaled(value, cost.log_unit[0]) if isinstance(cost, Scaled) else value
    return Barycenter(
        component, cast(Array, whole), ok=mixture.ok, converged=(converged | empty)[0]
    )


@takes_angles
def best_single(mixture: Mixture, divergence: Divergence = KL()) -> Barycenter:
    """The ``q`` that minimises ``D(normalised mixture || q)``: the thesis's BSDA.

    Under `KL` and `ISE` it is the barycenter. ``cost`` is that minimum times the mass.

    The likeness measures are exact. The KL and Chernoff families integrate by quadrature for
    Gaussians in one dimension, and otherwise over 16,384 fixed samples, which suits a few
    dimensions. `SquaredWasserstein` needs one dimension. Integration takes up to 4,096 components.

    Examples:
        >>> from mixred_jax import Gaussian, ReverseKL
        >>> mixture = Mixture([0.3, 0.7], Gaussian([[0.0], [20.0]], [[1.0]]))
        >>> round(float(best_single(mixture, ReverseKL()).component.mean[0]), 3)
        20.0
    """
    require_mixture(mixture)
    require_divergence(divergence, mixture.components, merging=True)
    in_lanes, name = divergence.in_lanes(), type(divergence).__name__
    if isinstance(in_lanes, SquaredWasserstein) and not is_univariate_gaussian(mixture.components):
        raise ValueError(f"best_single supports {name} for Gaussians in one dimension only.")
    if not isinstance(in_lanes, Likeness):
        is_integrated = isinstance(in_lanes, ChernoffFamily | SquaredWasserstein)
        if reverse_share(in_lanes) is None and not is_integrated:
            raise ValueError(f"best_single supports the built-in divergences, not {name}.")
        advice = "It integrates numerically. Reduce the mixture first, or use barycenter."
        require_at_most(mixture, MAX_INTEGRATED, f"best_single under {name}", advice)
    return apply(
        _best_single,
        {"mixture": mixture},
        divergence=divergence,
        merges=isinstance(in_lanes, Likeness),
        slot_axes=(),
        passes=1 if isinstance(in_lanes, Likeness) else lambda n: 1 + SAMPLES // n,
        holds=16 * SAMPLES,
    )
