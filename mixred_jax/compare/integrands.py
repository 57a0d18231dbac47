"""Integrals over the densities of mixtures: where to evaluate them, and what to sum.

Nodes are in the users' layout, for one mixture; callers ``vmap`` over the lanes.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..divergences import KL, InLanes, Jeffreys, ReverseKL
from ..engine.protocols import Weighted
from ..families import DiagonalGaussian, Family, Gaussian, Product
from ..families.operations import factors
from ..numerics.types import UserTree
from .sampling import evenly, gathered, log_densities, normalized, stratified

#: The most components that a verb takes where it must integrate on `integration_nodes`.
MAX_INTEGRATED = 4096
SAMPLES = 16_384
_BREAKS = np.arange(-9, 9.1, 0.75)  # standard deviations at which quadrature panels end
_ABSCISSAE, _PANEL_WEIGHTS = np.polynomial.legendre.leggauss(10)


def is_univariate_gaussian(components: Family) -> bool:
    return isinstance(components, Gaussian | DiagonalGaussian) and components.mean.shape[-1] == 1


def integration_nodes(pool: Weighted, samples: int = SAMPLES) -> tuple[UserTree, Array]:
    """Points, and the logs of their weights, for integrals over one mixture's whole range."""
    if is_univariate_gaussian(pool.item):
        deviations, dtype = jnp.sqrt(pool.item.variance), pool.weight.dtype
        ends = jnp.sort((pool.item.mean + deviations * _BREAKS.astype(dtype)).ravel())
        half = jnp.diff(ends)[:, None] / 2
        x = ends[:-1, None] + half * (1 + _ABSCISSAE.astype(dtype))
        return x.ravel()[:, None], jnp.log(half * _PANEL_WEIGHTS.astype(dtype)).ravel()
    # Half go evenly, since a light component may hold most of an integral.
    strata = stratified(normalized(pool.weight) + evenly(pool.weight), samples // 2, least=1)
    x = _mirrored_draws(gathered(pool.item, strata.source))
    counts = 2 * strata.counts.astype(pool.weight.dtype)
    log_drawn = log_densities(Weighted(counts, pool.item), x)
    return x, jnp.where(jnp.isfinite(log_drawn), -log_drawn, -jnp.inf)


def _mirrored_draws(sources: UserTree) -> UserTree:
    """Two fixed draws from each source. A Gaussian's lie opposite each other.

    That cancels the slope of a distant density's log, which is most of the noise in a large KL.
    """
    twice = jax.tree.map(lambda leaf: jnp.concatenate([leaf, leaf]), sources)
    x = twice.draw_singular(jax.random.key(0), twice)

    def mirrored(factor: Family, part: Array) -> Array:
        if not isinstance(factor, Gaussian | DiagonalGaussian):
            return part
        half = part[: len(factor.mean)]
        return jnp.concatenate([half, factor.mean + (factor.mean - half)])

    return (
        tuple(map(mirrored, factors(sources), x))
        if isinstance(sources, Product)
        else mirrored(sources, x)
    )


def reverse_share(divergence: InLanes) -> float | None:
    """How much of a member of the KL family is ``KL(q || p)``; ``None`` for any other measure."""
    if isinstance(divergence, Jeffreys):
        return divergence.alpha
    return 0.0 if isinstance(divergence, KL) else 1.0 if isinstance(divergence, ReverseKL) else None


def _kl_integrand(log_p: Array, log_q: Array) -> Array:
    """``p log(p / q) - p + q``, which is never negative."""
    both = (log_p > -jnp.inf) & (log_q > -jnp.inf)
    p, q, gap = jnp.exp(log_p), jnp.exp(log_q), jnp.where(both, log_p - log_q, 0)
    near = jnp.abs(gap) < 1
    value = jnp.where(near, p * (gap + jnp.expm1(-jnp.where(near, gap, 0))), p * (gap - 1) + q)
    return jnp.where(both, value, jnp.where(log_p > -jnp.inf, jnp.inf, q))


def jeffreys_integrand(log_p: Array, log_q: Array, alpha: float) -> Array:
    terms = (1 - alpha, log_p, log_q), (alpha, log_q, log_p)
    return jnp.stack([share * _kl_integrand(*logs) for share, *logs in terms if share]).sum(0)


def deficit_integrand(log_p: Array, log_q: Array, alpha: float) -> Array:
    """``alpha p + (1 - alpha) q - p**alpha * q**(1 - alpha)``, which keeps its digits as q -> p."""
    both = (log_p > -jnp.inf) & (log_q > -jnp.inf)
    p, q, gap = jnp.exp(log_p), jnp.exp(log_q), jnp.where(both, log_p - log_q, 0)
    near = both & (jnp.abs(gap) * max(abs(alpha), 1) < 1)
    small = jnp.where(near, gap, 0)
    blended = jnp.exp(jnp.where(both, alpha * log_p + (1 - alpha) * log_q, -jnp.inf))
    if not 0 < alpha < 1:
        uncovered = ~both & ((log_p if alpha > 1 else log_q) > -jnp.inf)
        blended = jnp.where(uncovered, jnp.inf, blended)
    close = q * (alpha * jnp.expm1(small) - jnp.expm1(alpha * small))
    return jnp.where(near, close, alpha * p + (1 - alpha) * q - blended)
