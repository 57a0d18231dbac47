"""Monte Carlo estimates of the divergences that have no closed form between mixtures.

Each is an importance-sampled sum of terms, one for each sample. `proposals` says where to draw.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..divergences import KL, Chernoff, Divergence, InLanes
from ..divergences.chernoff import ChernoffFamily
from ..divergences.circular import takes_angles
from ..divergences.overlap import log_overlap
from ..engine.arguments import (
    Batched,
    require_at_most,
    require_divergence,
    require_key,
    require_mixture,
    static_size,
)
from ..engine.protocols import Weighted
from ..engine.results import Result
from ..engine.running import apply
from ..engine.screening import Screened
from ..families import Bernoulli, BernoulliSet, Poisson, Product
from ..families.operations import blend, factors, resolved
from ..mixture import Mixture
from ..numerics.elementary import epsilon, log, ratio
from ..numerics.types import UserTree
from ..numerics.xla.lanes import flip, select, total
from ..numerics.xla.settings import own_settings
from .integrands import deficit_integrand, jeffreys_integrand, reverse_share
from .proposals import around, log_pair_terms, peaks
from .sampling import Strata, at_samples, gathered, log_sums, normalized, stratified

MAX_SAMPLES = 100_000_000
#: The most pairs of a component of one mixture with one of the other.
MAX_PAIRS = 2**28
_GRID = 16  # levels in each nat, to which the chances of pairs are rounded
_UNSEEN = 1.5  # samples; three times as many are the most that a run is likely to have missed


class Estimate(Result):
    """A Monte Carlo estimate for each pair of mixtures.

    Attributes:
        value: The estimate.
        standard_error: Its standard deviation, as the samples show it, with allowances for
            rounding and for regions too small to hold a sample. It has no derivative.
    """

    value: Array
    standard_error: Array


class _Measured(NamedTuple):
    value: Array
    error: Array

    def times(self, factor: Array | float) -> "_Measured":
        return _Measured(self.value * factor, self.error * jnp.abs(factor))


def _summed(terms: Array, strata: Strata, rounding: Array | float) -> _Measured:
    """The sum of the terms. ``rounding`` is an error that more samples would not average out."""

    counts, largest = strata.counts.astype(terms.dtype), jnp.abs(terms).max()
    scaled = ratio(terms, largest)
    within = functools.partial(
        jax.ops.segment_sum,
        segment_ids=strata.source,
        num_segments=len(counts),
        indices_are_sorted=True,
    )
    means = ratio(within(scaled), counts)
    variances = ratio(within((scaled - means[strata.source]) ** 2), counts - 1)
    error = largest * jnp.sqrt((counts * variances + (_UNSEEN * means) ** 2).sum())
    return _Measured(terms.sum(), lax.stop_gradient(error + rounding))


def _drawn(key: Array, sources: UserTree) -> tuple[UserTree, Array | float]:
    """A sample from each source, and a factor of 1 for its term.

    A count does not move with its parameters. The factor has the derivative of its chance instead.
    """
    x = sources.draw_singular(key, sources)
    pairs = zip(factors(sources), x if isinstance(sources, Product) else (x,), strict=True)
    parts = [(f.chance, y[0]) if isinstance(f, BernoulliSet) else (f, y) for f, y in pairs]
    logs = [one.log_density(part) for one, part in parts if isinstance(one, Poisson | Bernoulli)]
    return x, jnp.exp(sum(one - lax.stop_gradient(one) for one in logs)) if logs else 1.0


def _joined(parts: list[Weighted]) -> Weighted:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)


def _integral(
    key: Array,
    integrand: Callable[[Array, Array], Array],
    weights: tuple[Array, Array],
    proposals: list[Weighted],
    samples: int,
) -> _Measured:
    """The integral of ``integrand(log a, log b)``, which scales with the two densities.

    The first two ``proposals`` hold the components of ``a`` and ``b``, which have the ``weights``.
    Each term is divided by the density of all the samples together: Veach's balance heuristic.
    """
    pool = _joined(proposals)
    strata = stratified(pool.weight, samples)
    x, factor = _drawn(key, gathered(pool.item, strata.source))
    ends = np.cumsum([len(own) for own in weights])
    counts = jnp.split(strata.counts.astype(pool.weight.dtype), ends)

    def densities(logs: Array) -> Array:
        sets = zip(jnp.split(logs, ends), (*weights, counts[2]), counts, strict=True)
        return jnp.stack([log_sums(part, jnp.stack(both)) for part, *both in sets], 1)

    (log_a, log_b, _), drawn = at_samples(densities, pool.item, x)
    (log_drawn,) = log_sums(drawn, jnp.ones_like(drawn, shape=(1, len(drawn))))
    # A draw at the very edge of a support, such as a matrix that is singular to rounding.
    log_a, log_b = (
        jnp.where(jnp.isfinite(log_drawn), y - log_drawn, -jnp.inf) for y in (log_a, log_b)
    )
    terms = factor * integrand(log_a, log_b)

    # The log densities are good to some roundings of their size, and the integrand is about the
    # square of their gap.
    noise = 2 * epsilon(terms) * (1 + jnp.abs(jnp.nan_to_num(log_drawn, neginf=0, posinf=0)))
    rounding = (noise * jnp.abs(terms) + noise**2 * jnp.exp(jnp.minimum(log_a, log_b))).sum()
    return _summed(terms, strata, rounding)


def _log_coefficient(key: Array, a: Weighted, b: Weighted, alpha: float, samples: int) -> _Measured:
    """The log of the integral of ``a**alpha * b**(1 - alpha)``, however small, for 0 < alpha < 1.

    The integrand is at most the sum of ``(w p)**alpha * (v q)**(1 - alpha)`` over all pairs of
    components, and at least its greatest term. That sum is a mixture of blends, to draw from. It is
    also the product of a sum over ``a`` and one over ``b``, so its density costs no more than they.
    """
    terms = log_pair_terms(a, b, alpha).ravel()
    terms = jnp.where(jnp.isnan(terms), -jnp.inf, terms)
    top = terms.max()
    # On a grid the chances change only in jumps, and the terms carry all of the derivative.
    log_chances = jnp.round(_GRID * (terms - jnp.where(top > -jnp.inf, top, 0))) / _GRID
    bounds, (choosing, drawing) = jnp.cumsum(jnp.exp(log_chances)), jax.random.split(key)
    places = bounds[-1] * (1 - jax.random.uniform(choosing, (samples,), bounds.dtype))
    pair = jnp.searchsorted(bounds, places)
    pair = jnp.where(log_chances[pair] > -jnp.inf, pair, terms.argmax())
    (w, p), (v, q) = flip(list(map(gathered, (a, b), jnp.divmod(pair, len(b.weight)))))
    x, factor = _drawn(drawing, flip(resolved(blend(p, q, alpha, 1 - alpha).component)))

    def log_share(mixture: Weighted, power: float, logs: Array) -> Array:
        live = mixture.weight > 0
        powers = jnp.where(live, jnp.where(live, mixture.weight, 1) ** power, 0)
        (whole,), (parts,) = (
            log_sums(logs, mixture.weight[None]),
            log_sums(power * logs, powers[None]),
        )
        return jnp.where(jnp.isfinite(whole), power * whole - parts, 0)

    def log_ratio(logs: Array) -> Array:
        in_a, in_b = jnp.split(logs, [len(a.weight)])
        return log_share(a, alpha, in_a) + log_share(b, 1 - alpha, in_b)

    own = alpha * log(w) + (1 - alpha) * log(v) + log_overlap(p, q, alpha, 1 - alpha)
    logs = at_samples(log_ratio, _joined([a, b]).item, x) + (own - top) - log_chances[pair]
    one_stratum = Strata(jnp.zeros(samples, jnp.int32), jnp.full(1, samples))
    mean, error = _summed(factor * jnp.exp(logs) / samples, one_stratum, 0.0)
    error = error / mean + 4 * epsilon(top) * (1 + jnp.abs(top))
    found = _Measured(top + log(bounds[-1] * mean), lax.stop_gradient(error))
    return select(top > -jnp.inf, found, _Measured(top, jnp.zeros_like(top)))


def _estimate_one(
    key: Array, a: Weighted, b: Weighted, divergence: InLanes, samples: int
) -> _Measured:
    # Work at a mass of about 1, and scale back. Chernoff alone does not see the masses at all.
    masses = jnp.stack([a.weight.sum(), b.weight.sum()])
    masses = jnp.ones_like(masses) if isinstance(divergence, Chernoff) else masses
    scale = lax.stop_gradient(masses.max())
    mass_a, mass_b = ratio(masses, scale)
    a, b = (Weighted(normalized(x.weight), x.item) for x in (a, b))
    weights, share = (mass_a * a.weight, mass_b * b.weight), reverse_share(divergence)
    in_a, beyond_a = around(a, b, unbounded=share not in (None, 1))
    in_b, beyond_b = around(b, a, unbounded=share not in (None, 0))
    proposals = [in_a, in_b, beyond_a, beyond_b]

    if share is not None:
        integrand = functools.partial(jeffreys_integrand, alpha=share)
        return _integral(key, integrand, weights, proposals, samples).times(scale)

    assert isinstance(divergence, ChernoffFamily)
    alpha = divergence.alpha
    integrand = functools.partial(deficit_integrand, alpha=alpha)
    if not 0 < alpha < 1:
        further, diverges = peaks(a, b, alpha) if alpha > 1 else peaks(b, a, 1 - alpha)
        deficit = _integral(key, integrand, weights, proposals + further, samples)
        value, error = deficit.times(scale * divergence.per_deficit)
        # Samples cannot show that an integral diverges.
        return _Measured(jnp.where(diverges, jnp.inf, value), error)

    # The deficit 1 - c keeps its digits for near mixtures, and the coefficient c for far ones.
    (near_key, far_key), few = jax.random.split(key), max(samples // 4, 2)
    deficit = _integral(near_key, integrand, weights, proposals, samples - few)
    log_c = _log_coefficient(far_key, a, b, alpha, few)
    is_near = log_c.value > math.log(0.5)
    if isinstance(divergence, Chernoff):
        small = jnp.where(is_near, jnp.minimum(deficit.value, 1 - epsilon(scale)), 0)
        near = _Measured(-jnp.log1p(-small), deficit.error / (1 - small))
        return select(is_near, near, log_c.times(-1.0))
    c = mass_a**alpha * mass_b ** (1 - alpha) * jnp.exp(log_c.value)
    far = _Measured(alpha * mass_a + (1 - alpha) * mass_b - c, c * log_c.error + epsilon(c))
    return select(is_near, deficit, far).times(scale * divergence.per_deficit)


def _estimate(
    a: Screened, b: Screened, keys: Array, divergence: InLanes, samples: int, kind: Hashable
) -> Estimate:
    def one(key: Array, a: Weighted, b: Weighted) -> _Measured:
        return _estimate_one(jax.random.wrap_key_data(key, impl=kind), a, b, divergence, samples)

    first, second = (flip(Weighted(x.weights, x.floored)) for x in (a, b))
    value, error = jax.vmap(one)(keys.T, first, second)
    ok = a.ok & (total(a.weights) > 0) & (total(b.weights) > 0)
    error = lax.stop_gradient(jnp.where(value == jnp.inf, 0, error))
    return Estimate(value, error, ok=ok, converged=jnp.ones_like(ok))


@own_settings()
@takes_angles
def estimate_divergence(
    key: Array, a: Mixture, b: Mixture, divergence: Divergence = KL(), *, samples: int = 10_000
) -> Estimate:
    """Estimate ``D(a || b)`` between the mixtures' densities, for the KL and Chernoff families.

    Samples are drawn where the integrand lies, be that between the mixtures or in a light
    component's tail, so three standard errors nearly always cover the true value.

    For masses other than 1 these are the usual extensions: KL integrates ``a log(a / b) - a + b``,
    so the value scales with a common mass. `Chernoff` and `Bhattacharyya` ignore the masses.

    Args:
        key: Each mixture of the batch gets samples of its own from it.
        a: The first mixture.
        b: The second. Neither may be empty.
        divergence: Any but `SquaredWasserstein` and those that `mixture_divergence` gives exactly.
        samples: How many to draw in all; at least two for each component are. Static.

    Returns:
        An `Estimate`. The gradient of its value estimates the true gradient. For Gaussians it is
        that of the value at a fixed key.

    Examples:
        >>> from mixred_jax import Gaussian
        >>> a, b = (Mixture([1.0], Gaussian([[mean]], [[1.0]])) for mean in (0.0, 1.0))
        >>> estimate = estimate_divergence(jax.random.key(0), a, b)
        >>> bool(abs(estimate.value - 0.5) < 4 * estimate.standard_error < 0.05)
        True
    """
    require_key(key)
    require_mixture(a, "first mixture")
    require_mixture(b, "second mixture")
    require_divergence(divergence, a.components, merging=False)
    in_lanes = divergence.in_lanes()
    if reverse_share(in_lanes) is None and not isinstance(in_lanes, ChernoffFamily):
        raise ValueError(
            "estimate_divergence supports the KL and Chernoff families, not "
            f"{type(divergence).__name__}. Use mixture_divergence for the likeness measures, and "
            "transport for SquaredWasserstein."
        )
    samples = static_size(samples, "samples", MAX_SAMPLES)
    require_at_most(a, MAX_PAIRS // b.slots, f"an estimate against {b.slots:,} components")
    batch, numbers = jnp.broadcast_shapes(a.batch_shape, b.batch_shape), a.components.numbers
    keys = jax.random.key_data(jax.random.split(key, batch))
    return apply(
        _estimate,
        {"a": a, "b": b},
        [Batched(keys, batch)],
        # With fewer samples, the number of slots would decide how many are drawn.
        slot_axes=() if samples >= max(1000, 16 * (a.slots + b.slots)) else None,
        passes=lambda n, m: 1 + samples // min(n, m),
        holds=64 * samples * numbers,
        refusal=lambda _: "an empty mixture has no density to sample",
        divergence=divergence,
        samples=samples,
        kind=jax.random.key_impl(key),
    )
