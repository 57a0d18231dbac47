"""Reduction of huge mixtures, in time that grows about as their size."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...divergences import KL, Divergence, InLanes, SquaredWasserstein
from ...engine.arguments import Batched, require_at_most, static_size
from ...engine.precision import float32_loss, with_enough_digits
from ...engine.protocols import Weighted
from ...engine.running import apply
from ...engine.screening import Screened
from ...families.coordinates import coordinates, euclidean_coordinates
from ...mixture import Mixture
from ...numerics.groups import Groups
from ...numerics.types import Components, UserArray
from ...numerics.xla.chunks import choose
from ...numerics.xla.dispatch import Effort
from ...numerics.xla.lanes import flip, pick, ranks, slots, take
from ...numerics.xla.schedules import InTrace, OnHost, leaves_room, suits_the_host
from ...numerics.xla.settings import own_settings
from ..greedy.merges import History, packed
from ..greedy.rules import MergeRule
from ..greedy.verbs import reduce, rule_for
from ..results import Reduction, from_history, from_labels
from .blocks import Plan, as_columns
from .rounds import Search, Start

#: The most components that `reduce_large` takes in one mixture.
MAX_COMPONENTS = 2**25
#: From this many components down, one exact descent over all of them is affordable.
EXACT = 2048
BLOCK = 256

_LENGTHS = 4  # to an octave, for which an eager call compiles


def levels_asked(size: int | Sequence[int]) -> tuple[list[int], tuple[int, ...]]:
    """The sizes as they were given, and the different ones from the finest down."""
    given = size if isinstance(size, list | tuple | range) or np.ndim(size) else [size]
    if not (sizes := [static_size(one) for one in given]):  # type: ignore[union-attr]
        raise ValueError("size must be a count or a sequence of counts, and is empty.")
    return sizes, tuple(sorted(set(sizes), reverse=True))


@dataclasses.dataclass(frozen=True)
class _Barycenters:
    """The `Merging` of a divergence."""

    rule: MergeRule
    divergence: InLanes

    def centers(self, components: Components, groups: Groups) -> Components:
        return self.divergence.centers(components, groups).components

    def places(self, components: Components, live: Array) -> Array:
        has_units = isinstance(self.divergence, SquaredWasserstein)
        places = euclidean_coordinates(components) if has_units else coordinates(components, live)
        return jnp.nan_to_num(places)


def _start(mixture: Screened, rule: MergeRule, divergence: InLanes) -> Start:
    """In lanes, so that its flip is what `Search` takes."""
    weights, components = lax.stop_gradient((mixture.searchable, mixture.floored))
    state, _ = packed(rule, weights, components)
    return Start(
        as_columns(Weighted(state.weight, components)),
        _Barycenters(rule, divergence).places(components, weights > 0),
        rule.log_unit(state.item) + jnp.zeros_like(weights[0]),
    )


def _search(
    mixture: Screened, sizes: tuple[int, ...], rule: MergeRule, divergence: InLanes
) -> Array:
    one = pick(Weighted(mixture.weights, mixture.floored), 0, -1)
    search = Search(InTrace(), Plan.of(_Barycenters(rule, divergence), one, BLOCK, EXACT))

    def each(start: Start) -> Array:
        starts, run = flip(start), lambda start: search(start, sizes)
        together = leaves_room(len(one.weight)) and len(start.log_unit) > 1
        return (jax.vmap(run)(starts) if together else lax.map(run, starts)).T

    return choose(each, _start(mixture, rule, divergence))


def _from_firsts(mixture: Screened, first: Array, size: int, divergence: InLanes) -> Reduction:
    own, live = slots(first) + jnp.zeros_like(first), mixture.weights > 0
    if type(divergence).centers is InLanes.centers:
        # A user's `barycenter` sees all n weights for each group, so merge in pairs instead.
        history = History(first, own, jnp.zeros_like(mixture.weights))
        return from_history(mixture, history, size, divergence)
    rank = ranks((first == own) & live)
    return from_labels(mixture, jnp.where(live, take(rank, first), -1), size, divergence)


def _level(mixture: Mixture, first: UserArray, size: int, divergence: Divergence) -> Reduction:
    extras, named = [Batched(first, mixture.batch_shape)], {"mixture": mixture}
    return apply(
        _from_firsts, named, extras, keeps_logs=True, passes=0, size=size, divergence=divergence
    )


def _in_one_trace(
    mixture: Mixture, sizes: tuple[int, ...], rule: MergeRule, divergence: Divergence
) -> list[Reduction]:
    n = mixture.slots
    firsts = apply(
        _search,
        {"mixture": mixture},
        keeps_logs=True,
        effort=Effort(4 * n * rule.numbers, 4 * n * BLOCK * rule.operations),
        sizes=sizes,
        rule=rule,
        divergence=divergence,
    )
    return [_level(mixture, firsts[..., k, :], size, divergence) for k, size in enumerate(sizes)]


def _rounded(count: int) -> int:
    step = max((1 << count.bit_length()) // (2 * _LENGTHS), 1)
    return -(-count // step) * step


def _on_the_host(
    mixture: Mixture, sizes: tuple[int, ...], rule: MergeRule, divergence: Divergence
) -> list[Reduction]:
    """One mixture on all cores, in shapes that serve other lengths and sizes too."""
    n, axis = mixture.slots, len(mixture.batch_shape)

    def lengthened(x: UserArray) -> np.ndarray:
        return np.pad(x, [(0, (_rounded(n) - n) * (k == axis)) for k in range(x.ndim)])

    def shortened(length: int, x: Array) -> Array:
        return jax.device_put(np.asarray(x)[(*[slice(None)] * axis, slice(length))])

    padded = jax.tree.map(lengthened, mixture)
    start = apply(
        _start, {"mixture": padded}, keeps_logs=True, passes=0, rule=rule, divergence=divergence
    )
    start, one = jax.tree.map(lambda x: np.asarray(x)[(0,) * axis], (start, padded.parts))
    merging = _Barycenters(rule, divergence.in_lanes())
    plan = Plan.of(merging, jax.tree.map(np.transpose, Weighted(*one)), BLOCK, EXACT)
    levels = []
    for size, first in zip(sizes, Search(OnHost(), plan)(start, sizes), strict=True):
        level = _level(padded, first.reshape(padded.weights.shape), _rounded(size), divergence)
        small = jax.tree.map(functools.partial(shortened, size), level.mixture)
        levels.append(dataclasses.replace(level, mixture=small, labels=shortened(n, level.labels)))
    return levels


@overload
def reduce_large(mixture: Mixture, size: int, divergence: Divergence = ...) -> Reduction: ...
@overload
def reduce_large(
    mixture: Mixture, size: Sequence[int], divergence: Divergence = ...
) -> list[Reduction]: ...
def reduce_large(
    mixture: Mixture, size: int | Sequence[int], divergence: Divergence = KL()
) -> Reduction | list[Reduction]:
    """Reduce kernel density estimates, particle clouds and other mixtures too large for `reduce`.

    It merges greedily too, but looks for a component's partner among 256 neighbours at a time.
    Once at most 2,048 are left they are reduced exactly, so up to that many it gives what `reduce`
    gives. Under `KL` it keeps the mass, mean and covariance.

    Args:
        mixture: Any batch of mixtures of up to 33,554,432 components. Time and memory grow about
            as their number.
        size: The slots of the result, or a sequence of them for levels of detail from one descent.
            Levels nest: inputs that share a label in one share a label in every smaller one.
            Static under ``jax.jit``.
        divergence: Prices each merge and supplies the merged components.

    Returns:
        A `Reduction`, whose mixture and cost are differentiable at the chosen labels. For a
        sequence of sizes, a list of them in the same order.

    Examples:
        >>> from mixred_jax import Gaussian
        >>> mixture = Mixture([0.2, 0.3, 0.5], Gaussian([[0.0], [0.5], [9.0]], [[1.0]]))
        >>> reduce_large(mixture, 2).labels.tolist()
        [0, 0, 1]
        >>> [level.labels.tolist() for level in reduce_large(mixture, [2, 1])]
        [[0, 0, 1], [0, 0, 0]]
    """
    asked, sizes = levels_asked(size)
    require_at_most(mixture, MAX_COMPONENTS, "reduce_large", "Split it into a batch of regions.")
    rule = rule_for(mixture, divergence, MAX_COMPONENTS)

    @own_settings()
    def levels() -> list[Reduction]:
        if mixture.slots <= EXACT:
            return [reduce(mixture, one, divergence) for one in sizes]
        is_alone = math.prod(mixture.batch_shape) == 1 and suits_the_host(mixture)
        return (_on_the_host if is_alone else _in_one_trace)(mixture, sizes, rule, divergence)

    found = dict(zip(sizes, with_enough_digits(levels, float32_loss(mixture)), strict=True))
    return [found[one] for one in asked] if np.ndim(size) else found[asked[0]]
