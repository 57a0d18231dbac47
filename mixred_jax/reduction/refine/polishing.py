"""Polishing: Hartigan's method, which moves one component at a time between clusters.

`refine` compares a component with centers that it has itself helped to place, and so it tends
to stay. Here it is first taken out of its cluster, and then joins the one that it costs least.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...compare.transport.pricing import Pricing
from ...divergences import KL, Divergence, InLanes
from ...engine.arguments import Batched, require_divergence, require_mixture, static_size
from ...engine.protocols import Weighted
from ...engine.running import apply
from ...engine.screening import Screened
from ...engine.units import comparable
from ...mixture import Mixture
from ...numerics.elementary import ratio
from ...numerics.groups import Groups
from ...numerics.solvers.driver import repeat
from ...numerics.types import Components, LaneTree
from ...numerics.xla.chunks import choose
from ...numerics.xla.device import fenced, single_kernel
from ...numerics.xla.lanes import expand, greatest, least_and_index, put, select, take, total
from ..greedy.merges import packed
from ..greedy.rules import MergeRule, merge_rule
from ..results import REDUCTION_AXES, Reduction
from .clusters import from_partition, recentered, widened_alike


def polish(
    mixture: Mixture, reduction: Reduction, divergence: Divergence = KL(), *, max_sweeps: int = 1000
) -> Reduction:
    """Move single components between the clusters of a reduction until no move lowers the cost.

    Under `KL` and `ReverseKL` each move is judged by its exact gain. Under other divergences the
    gain is estimated from pair bounds, and a sweep of moves stands only if the true cost fell.
    No cluster is emptied or opened, and what was pruned stays pruned.

    Args:
        mixture: The originals, of ``n`` components.
        reduction: A reduction of them to ``m``. A sweep takes time in proportion to ``n * m``.
        divergence: Prices the moves and supplies the barycenters.
        max_sweeps: The most passes over the components. Static.

    Returns:
        A `Reduction` whose cost under ``divergence`` is no higher than that of ``reduction``.

    Examples:
        >>> from mixred_jax import Gaussian, reduce
        >>> mixture = Mixture([1.0] * 4, Gaussian([[0.0], [2.0], [3.0], [5.0]], [[4.0]]))
        >>> greedy = reduce(mixture, 2)
        >>> round(float(greedy.cost), 3), round(float(polish(mixture, greedy).cost), 3)
        (0.493, 0.446)
    """
    require_mixture(mixture)
    require_divergence(divergence, mixture.components, merging=True)
    if not isinstance(reduction, Reduction):
        raise TypeError(
            f"polish needs a Reduction, with its labels, not {type(reduction).__name__}. "
            "To start from a mixture, pass refine(mixture, start)."
        )
    n = mixture.slots
    if reduction.labels.shape[-1] != n:
        raise ValueError(
            f"The reduction has labels for {reduction.labels.shape[-1]} components, "
            f"but the mixture has {n}."
        )
    mixture, reduced = widened_alike(mixture, reduction.mixture)
    mixtures, in_lanes = {"mixture": mixture}, divergence.in_lanes()
    if not in_lanes.associative:  # otherwise the labels say all, and the floor stays `reduce`'s
        mixtures["reduction"] = reduced
    rule = merge_rule(in_lanes, mixture.components)
    given, batch = _Given(reduced.mass, reduction.pruned_mass, reduction.ok), reduced.batch_shape
    return apply(
        _polish,
        mixtures,
        [Batched(reduction.labels, batch, per_slot=True), Batched(given, batch)],
        merges=True,
        slot_axes=REDUCTION_AXES,
        sized_by=None if in_lanes.associative else 1,
        size=reduced.slots,
        refusal=lambda _: "the reduction's labels do not belong to this mixture",
        rule=rule,
        divergence=divergence,
        max_sweeps=static_size(max_sweeps, "max_sweeps"),
    )


class _Given(NamedTuple):
    mass: Array
    pruned_mass: Array
    ok: Array


def _polish(
    mixture: Screened,
    *operands: LaneTree,
    size: int,
    wanted: Array | int,
    rule: MergeRule,
    divergence: InLanes,
    max_sweeps: int,
) -> Reduction:
    *start, labels, given = operands
    pruned = given.pruned_mass > 0
    unlabelled = (mixture.weights > 0) & (labels < 0)
    ok = mixture.ok & given.ok & (greatest(labels) < wanted) & (pruned | ~greatest(unlabelled))
    kept = mixture._replace(weights=jnp.where(unlabelled, 0, mixture.weights))

    search = functools.partial(_hartigan, rule, divergence, size, max_sweeps)
    labels = jnp.clip(labels, 0, size - 1).astype(jnp.int32)
    centers = start[0].floored if start else None
    partition = kept.weights, kept.floored, labels, centers
    labels, centers, converged = choose(lambda x: search(*x), partition)
    result = from_partition(kept, labels, size, divergence, centers)

    # Pruning may have handed the lost mass to the survivors.
    scale = jnp.where(pruned, ratio(given.mass, total(kept.weights)), 1)
    return dataclasses.replace(
        result,
        mixture=Mixture.unchecked(result.mixture.weights * scale, result.mixture.components),
        pruned_mass=total(mixture.weights - kept.weights),
        ok=ok,
        converged=result.converged & converged,
    )


class _Partition(NamedTuple):
    labels: Array
    centers: Components
    cost: Array


class _Search(NamedTuple):
    best: _Partition
    proposed: Array  # the labels after a sweep from the best
    improving: Array


def _hartigan(
    rule: MergeRule,
    divergence: InLanes,
    size: int,
    max_sweeps: int,
    weights: Array,
    components: Components,
    labels: Array,
    centers: Components,
) -> tuple[Array, Components, Array]:
    """The best labels, centers for them, and whether a further sweep was tried in vain."""
    members = jax.tree.map(lambda x: jnp.moveaxis(x, -2, 0), packed(rule, weights, components)[0])
    plain = functools.partial(_sweep, rule, size)
    sweep = single_kernel(plain) if rule.elementary else plain
    log_unit = Pricing.of(divergence, weights, components).log_unit

    def step(old: _Search, count: Array) -> _Search:
        groups = Groups(weights, old.proposed, size)
        centers = recentered(divergence, components, groups, old.best.centers).components
        cost = comparable(divergence.cost(components, centers, groups), log_unit)
        improving = old.improving & ((cost < old.best.cost) | (count == 0))
        tried = _Partition(old.proposed, None if divergence.associative else centers, cost)
        best = select(improving, tried, old.best)
        proposed = sweep(members, best.labels)
        return _Search(best, proposed, improving & greatest(proposed != best.labels))

    given = _Partition(labels, centers, jnp.zeros_like(weights[0]))
    start = _Search(given, labels, jnp.ones_like(weights[0], bool))
    end = repeat(step, start, lambda s: s.improving, max_sweeps + 1, masked=False)
    return end.state.best.labels, end.state.best.centers, end.converged


def _sweep(rule: MergeRule, size: int, members: Weighted, labels: Array) -> Array:
    """Give each of ``members[n, ..., lanes]`` in turn its best cluster.

    A cluster without one member is the merge of those before it and those after it. So nothing is
    ever subtracted, which would cancel where one member outweighs the rest.
    """

    @fenced
    def merge(p: Weighted, q: Weighted) -> Weighted:
        item = select(p.weight == 0, q.item, select(q.weight == 0, p.item, rule.merge(p, q)))
        return Weighted(p.weight + q.weight, item)

    @fenced
    def joining_costs(member: Weighted, clusters: Weighted) -> Array:
        cost = rule.cost(expand(member, -2), clusters)
        return jnp.where((clusters.weight > 0) & (cost < jnp.inf), cost, jnp.inf)

    def collect(clusters: Weighted, slot: tuple[Weighted, Array]) -> tuple[Weighted, Weighted]:
        member, label = slot
        later = take(clusters, label)
        return put(clusters, label, merge(later, member)), later

    def place(carry: tuple[Weighted, Weighted], slot: tuple) -> tuple[tuple, Array]:
        (earlier, clusters), (member, label, later) = carry, slot
        rest = merge(take(earlier, label), later)
        clusters = put(clusters, label, rest)
        costs = joining_costs(member, clusters)
        least, best = least_and_index(costs)
        moves = (member.weight > 0) & (rest.weight > 0) & (least < take(costs, label))
        label = jnp.where(moves, best, label)
        earlier, clusters = (
            put(x, label, merge(take(x, label), member)) for x in (earlier, clusters)
        )
        return (earlier, clusters), label

    example = expand(jax.tree.map(lambda x: x[0], members), -2)
    empty = Weighted(jnp.zeros_like(example.weight), example.item)
    empty = jax.tree.map(lambda x: jnp.repeat(x, size, -2), empty)
    clusters, later = lax.scan(collect, empty, (members, labels), reverse=True)
    return lax.scan(place, (empty, clusters), (members, labels, later))[1]
