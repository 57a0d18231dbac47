"""Pruning: delete components, and leave the others as they are."""

import dataclasses
import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ..divergences import ISE
from ..engine.arguments import (
    require_at_most,
    require_mixture,
    require_one_of,
    scaled_setting,
    setting,
    static_size,
)
from ..engine.log_weights import Logs
from ..engine.running import apply
from ..engine.screening import Screened
from ..engine.units import Quantity, Scaled, in_unit, log_size
from ..families import DiagonalGaussian, Family, Gaussian
from ..families.gaussian import LOG_TWO_PI
from ..families.operations import entropy, factors, unit
from ..mixture import Mixture
from ..numerics.elementary import epsilon, log, ratio
from ..numerics.types import Components, LaneTree
from ..numerics.xla.chunks import choose
from ..numerics.xla.device import unless
from ..numerics.xla.lanes import (
    greatest,
    least_and_index,
    put,
    ranks,
    running_total,
    select,
    slots,
    take,
    total,
)
from .removal import removal_order
from .results import REDUCTION_AXES, Reduction, reduction_of

#: The most components that pruning by cost takes. It keeps a matrix of all pairs.
MAX_BY_COST = 2048


def prune(
    mixture: Mixture,
    size: int | None = None,
    *,
    threshold: ArrayLike = 0.0,
    mass_fraction: ArrayLike | None = None,
    by: Literal["weight", "determinant", "cost"] = "weight",
    keep_mass: bool = True,
) -> Reduction:
    """Delete the least important components until every given limit holds. One always stays.

    Args:
        mixture: Any batch of mixtures.
        size: The most components to keep, and the slots of the result; by default those of
            ``mixture``. Static.
        threshold: Delete what scores below it. It broadcasts over the batch.
        mass_fraction: Keep only the best components that together hold this share of the mass.
        by: The score. ``"determinant"`` is ``weight / sqrt(det(covariance))``;
            of a `Product` it takes the Gaussian factors. ``"cost"`` deletes one at a time, and
            is the ISE between the mixture before and after, both at the original mass. It takes
            up to 2,048 components.
        keep_mass: Rescale the survivors to the original mass. Otherwise they keep their weights,
            as is usual in a PHD filter.

    Returns:
        A `Reduction` at no ``cost``, in which survivors keep their order.

    Examples:
        >>> from mixred_jax import Poisson
        >>> mixture = Mixture([0.125, 0.5, 0.375], Poisson([1.0, 5.0, 9.0]))
        >>> prune(mixture, threshold=0.25, keep_mass=False).mixture.weights.tolist()
        [0.5, 0.375, 0.0]
        >>> prune(mixture, 1).labels.tolist()
        [-1, 0, -1]
    """
    require_mixture(mixture)
    size = mixture.slots if size is None else static_size(size)
    require_one_of(by, "by", ("weight", "determinant", "cost"))
    if by == "determinant" and not _gaussian_factors(mixture.components):
        kind = mixture.components.describe()
        raise ValueError(f"Pruning by determinant needs a covariance, and {kind} has none.")
    if by == "cost":
        ISE().require(mixture.components, merging=False)
        require_at_most(mixture, MAX_BY_COST, "pruning by cost")
    extras = [scaled_setting(threshold, "threshold")]
    if mass_fraction is not None:
        extras.append(setting(mass_fraction, "mass_fraction", most=1))
    return apply(
        _prune,
        {"mixture": mixture},
        extras,
        keeps_logs=True,
        slot_axes=REDUCTION_AXES,
        passes=int(by == "cost"),
        holds=lambda n: 2 * n * n * (by == "cost"),
        refusal=lambda _: "a component's square has no finite integral, so the ISE has no value",
        size=size,
        by=by,
        keep_mass=bool(keep_mass),
    )


def _gaussian_factors(components: Components) -> list[Components]:
    return [x for x in factors(components) if isinstance(x, Gaussian | DiagonalGaussian)]


def log_deviation(components: Components) -> Array:
    """``log(sqrt(det(covariance)))`` in lanes, over all the Gaussian factors."""
    parts = _gaussian_factors(components)
    return functools.reduce(
        jnp.add, (entropy(x) - len(x.mean) * (1 + LOG_TWO_PI) / 2 for x in parts)
    )


def _prune(
    mixture: Screened,
    *limits: Quantity,
    size: int,
    by: str,
    keep_mass: bool,
    wanted: Array | int | None = None,
) -> Reduction:
    search = functools.partial(_survivors, size, by)
    wanted = (size if wanted is None else wanted) + jnp.zeros_like(mixture.ok, jnp.int32)
    kept, ok = choose(search, mixture.searchable, mixture.logs, mixture.floored, wanted, *limits)
    labels = ranks(kept)
    return kept_as_they_are(mixture, labels, size, keep_mass, ok)


def kept_as_they_are(
    mixture: Screened, labels: Array, size: int, keep_mass: bool, ok: Array | bool = True
) -> Reduction:
    """The reduction to the labelled components, each on its own."""
    weights = jnp.where(labels < 0, 0, mixture.weights)
    gain = ratio(total(mixture.weights), total(weights)) if keep_mass else jnp.ones_like(weights[0])
    if mixture.logs is None:
        return reduction_of(
            mixture, *_placed(weights * gain, mixture.components, labels, size), labels, ok=ok
        )
    values, in_use, log_unit = mixture.logs
    live = in_use & (weights > 0)
    if keep_mass:  # in logs, since the survivors may all be far lighter than what went
        top = greatest(jnp.where(live, lax.stop_gradient(values), -jnp.inf))
        left = total(jnp.exp(jnp.where(live, values - top, -jnp.inf)))
        rise = log(jnp.where(left > 0, ratio(total(mixture.weights), left), 1))
        values += jnp.where(left > 0, rise + (log_unit - top), 0)
    weights = jnp.where(live, 1, weights * jnp.where(in_use, 1, gain))
    weights, (components, log_units) = _placed(
        weights, (mixture.components, jnp.where(live, values, 0)), labels, size
    )
    return reduction_of(mixture, weights, components, labels, ok=ok, log_units=log_units)


def _survivors(
    size: int,
    by: str,
    weights: Array,
    logs: Logs | None,
    components: Components,
    wanted: Array,
    threshold: Scaled,
    fraction: Array | None = None,
) -> tuple[Array, Array]:
    """Which slots stay, and whether the request had a meaning."""
    live, ok = weights > 0, threshold.value >= 0
    log_threshold = log_size(threshold).astype(weights.dtype)
    log_weights = log(weights) if logs is None else logs.values
    if by == "cost":
        log_unit = 0 if logs is None else logs.log_unit
        score, kept, exists = removal_order(weights, components, log_threshold - 2 * log_unit)
        ok &= exists
    elif by == "determinant":
        score = log_weights - log_deviation(components)
        kept = score >= log_threshold
    else:
        score, kept = weights, weights >= in_unit(threshold).astype(weights.dtype)
        if logs is not None:
            score = jnp.where(logs.in_use, log_weights, score)
            kept = jnp.where(logs.in_use, log_weights >= log_threshold, kept)
    score = jnp.where(live, score, -jnp.inf)
    if fraction is not None:
        ok &= (fraction >= 0) & (fraction <= 1)
    best = functools.partial(among_best, score, size, weights, fraction, wanted)
    has_room = (total(live.astype(jnp.int32)) <= wanted).all()
    kept &= unless(has_room, live, best) if fraction is None else best()
    return live & (kept | (slots(score) == least_and_index(-score)[1])), ok


def among_best(
    score: Array,
    size: int,
    weights: Array,
    fraction: Array | None = None,
    wanted: Array | None = None,
) -> Array:
    """Which slots are of the ``size`` best, or of the ``wanted`` best if those are fewer, and of
    the fewest best that hold the ``fraction``."""
    count = len(score) if fraction is not None else min(size, len(score))
    order = lax.top_k(score.T, count)[1].T
    kept = slots(order) + jnp.zeros_like(order) < (size if wanted is None else wanted)
    if fraction is not None:
        # Summed from the light end, where nothing is lost beside a heavy weight.
        tail = running_total(take(weights, order[::-1]))[::-1]
        slack = jnp.where(fraction < 1, 4 * epsilon(weights), 0)
        kept &= tail > (1 - fraction + slack) * tail[0]
    return put(jnp.zeros_like(score, bool), order, kept)


def compacted(weights: Array, components: LaneTree, size: int) -> tuple[Array, LaneTree]:
    """The live slots, of which there are at most ``size``, followed by padding."""
    live = weights > 0
    labels = ranks(live)
    return _placed(weights, components, labels, size)


def _placed(
    weights: Array, components: LaneTree, labels: Array, size: int
) -> tuple[Array, LaneTree]:
    own = slots(labels) + jnp.zeros_like(labels)
    source = jnp.full_like(labels, -1, shape=(size + 1, labels.shape[-1]))
    source = put(source, jnp.where((labels < 0) | (labels > size), size, labels), own)[:size]
    chosen, components = take((weights, components), jnp.maximum(source, 0))
    chosen = jnp.where(source < 0, 0, chosen)
    filler = jax.tree.map(unit, components, is_leaf=lambda x: isinstance(x, Family))
    return chosen, select(chosen > 0, components, filler)


def after_pruning(result: Reduction, weights: Array, keep_mass: bool) -> Reduction:
    """A reduction of the labelled ones among ``weights``, with the mass of the others settled."""
    left, components = result.mixture.parts
    if keep_mass:
        kept, whole = total(jnp.where(result.labels < 0, 0, weights)), total(weights)
        left *= ratio(whole, kept)
    return dataclasses.replace(
        result,
        mixture=Mixture.unchecked(left, components),
        pruned_mass=total(jnp.where(result.labels < 0, weights, 0)),
    )
