"""A reduction, and how it is built from the choices that a loop made."""

import jax.numpy as jnp
from jax import Array, lax

from ..divergences import InLanes
from ..divergences.base import Centers
from ..engine.log_weights import from_logs, to_logs
from ..engine.packing import SIZE, SlotAxes
from ..engine.protocols import Weighted
from ..engine.results import Result
from ..engine.screening import Screened
from ..engine.units import Quantity
from ..mixture import Mixture
from ..numerics.groups import Groups
from ..numerics.types import ArrayInput, Components, UserTree
from ..numerics.xla.chunks import choose
from ..numerics.xla.device import fenced, on_cpu, unless
from ..numerics.xla.lanes import (
    flat_places,
    least,
    put,
    ranks,
    select,
    slots,
    take,
    take_pair,
    total,
)
from ..numerics.xla.places import read, write
from ..numerics.xla.routines import as_routine
from .carrying import carry, of_the_heaviest, weighted_average
from .greedy.merges import History

#: For `apply`: which axes of a `Reduction` run over slots.
REDUCTION_AXES: SlotAxes = ("labels", (0,)), ("mixture", (SIZE,))


class Reduction(Result):
    """Smaller mixtures, and how they came from the originals.

    Attributes:
        mixture: Exactly the slots that were asked for: live components first, then padding.
        labels: ``[..., n]``, the output slot of each input; -1 for what is absent or pruned.
        cost: The sum of ``w_i D(q_i || its output component)`` over what was not pruned. Where
            each output weight is the sum of its inputs', this bounds the transport cost.
        size: The number of live components.
        pruned_mass: The weight that was dropped.
    """

    mixture: Mixture
    labels: Array
    cost: Array
    size: Array
    pruned_mass: Array

    def average(self, original: Mixture, data: UserTree, fill: ArrayInput = 0) -> UserTree:
        """Carry data on the original's components to the new ones, by weighted average.

        Args:
            original: The mixture that was reduced, whose weights count.
            data: An array ``[..., n, *rest]``, or a pytree of them.
            fill: What padding gets.

        Examples:
            >>> from mixred_jax import Poisson, reduce
            >>> mixture = Mixture([0.25, 0.75, 1.0], Poisson([1.0, 1.1, 9.0]))
            >>> reduce(mixture, 2).average(mixture, [0.0, 4.0, 7.0]).round(6).tolist()
            [3.0, 7.0]
        """
        return carry(weighted_average, self, original, data, fill)

    def heaviest(self, original: Mixture, data: UserTree, fill: ArrayInput = None) -> UserTree:
        """Like `average`, but each new component takes its heaviest member's data, such as an id.

        Padding gets ``fill``, or zeros.

        Examples:
            >>> from mixred_jax import Poisson, reduce
            >>> mixture = Mixture([0.25, 0.75, 1.0], Poisson([1.0, 1.1, 9.0]))
            >>> reduce(mixture, 2).heaviest(mixture, ["ann", "bob", "cy"]).tolist()
            ['bob', 'cy']
        """
        return carry(of_the_heaviest, self, original, data, fill)


def reduction_of(
    mixture: Screened,
    weights: Array,
    components: Components,
    labels: Array,
    *,
    cost: Quantity | None = None,
    ok: Array | bool = True,
    converged: Array | bool = True,
    log_units: Array | None = None,
) -> Reduction:
    """The reduction of ``mixture`` to these components, live ones first. All in lanes.

    What has no label counts as pruned. If the mixture has logs, each new weight is in a unit of
    its own, with the log ``log_units``.
    """
    reduced = Mixture.unchecked(weights, components)
    if mixture.logs is not None:
        assert log_units is not None
        in_use = mixture.logs.in_use
        exact, far_logs = from_logs(to_logs(jnp.where(in_use, weights, 0), None) + log_units)
        reduced = Mixture.unchecked(jnp.where(in_use, exact, weights), components, far_logs)
    return Reduction(
        reduced,
        labels,
        cost=jnp.zeros_like(weights[0]) if cost is None else mixture.absolute(cost),  # type: ignore[arg-type]
        size=total((weights > 0).astype(jnp.int32)),
        pruned_mass=pruned_mass(mixture, labels),
        ok=mixture.ok & ok,
        converged=jnp.ones_like(mixture.ok) & converged,
    )


def pruned_mass(mixture: Screened, labels: Array) -> Array:
    """The weight of what has no label."""
    pruned = (labels < 0) & (mixture.weights > 0)
    weights = jnp.where(pruned, mixture.weights, 0)
    if mixture.logs is not None:
        exact = jnp.exp(jnp.where(pruned & mixture.logs.in_use, mixture.logs.values, -jnp.inf))
        weights = jnp.where(mixture.logs.in_use, exact, weights)
    return total(weights)


def groups_of(mixture: Screened, labels: Array, size: int) -> tuple[Groups, Array | None]:
    """The labelled groups and, under log-weights, the log of the unit that each one is in."""
    weights = jnp.where(labels < 0, 0, mixture.weights)
    groups = Groups(weights, labels, size)
    if mixture.logs is None:
        return groups, None
    values, in_use, _ = mixture.logs
    live = in_use & (weights > 0)

    def peaks() -> tuple[Array, Array]:
        peak = groups.greatest(values)
        peak = jnp.where(in_use & (peak > -jnp.inf), peak, 0)
        return peak, groups.spread(peak)

    zeros = jnp.zeros_like(values, shape=(size, len(in_use))), jnp.zeros_like(values)
    log_units, own = unless(~in_use.any(), zeros, peaks)
    relative = jnp.maximum(jnp.exp(jnp.where(live, values - own, 0)), jnp.finfo(own.dtype).tiny)
    return groups.reweighted(jnp.where(live, relative, weights)), log_units


def from_labels(
    mixture: Screened,
    labels: Array,
    size: int,
    divergence: InLanes,
    centers: Centers | None = None,
) -> Reduction:
    """The reduction that merges equal labels, into their barycenters unless ``centers`` are given.

    The labels must be compact: ``0 .. k - 1`` all in use, and -1 at what is absent or pruned.
    """
    groups, log_units = groups_of(mixture, labels, size)
    cost = divergence.cost if centers else divergence.least_cost
    if centers:
        outputs = divergence.outputs(mixture, centers.components, groups)
    else:
        centers, outputs = divergence.centers_and_outputs(mixture, groups)
    found, converged = centers
    priced = groups
    if mixture.logs is not None:
        priced = groups.reweighted(jnp.where(labels < 0, 0, mixture.weights))
    return reduction_of(
        mixture,
        groups.mass,
        outputs,
        labels,
        cost=cost(mixture.floored, found, priced),
        converged=least(converged),
        log_units=log_units,
    )


def truncated(history: History, steps: Array) -> History:
    """The history in which each lane idles after its first ``steps``."""
    made = slots(history.kept) < steps
    return History(jnp.where(made, history.kept, history.gone), history.gone, history.cost * made)


def labels_of(history: History, weights: Array) -> Array:
    """The output slot of each input. Survivors keep their order."""
    own = slots(weights) + jnp.zeros_like(weights, jnp.int32)
    roots = _roots_in_turn if on_cpu() and len(history.kept) else _roots_by_doubling
    root = choose(roots, own, history.kept, history.gone)
    rank = ranks((root == own) & (weights > 0))
    return jnp.where(weights > 0, take(rank, root), -1)


def _roots_in_turn(own: Array, kept: Array, gone: Array) -> Array:
    """The slot that each one ends in. From the last merge back, what went follows what was kept."""

    def undone(root: Array, kept: Array, gone: Array) -> Array:
        def step(root: Array, merge: tuple[Array, Array]) -> tuple[Array, None]:
            return write(root, merge[1], fenced(read)(root, merge[0])), None

        return lax.scan(step, root, (kept, gone), reverse=True)[0]

    places = (flat_places(x).ravel() for x in (kept, gone))
    return as_routine(undone, own.ravel(), *places).reshape(own.shape)


def _roots_by_doubling(own: Array, kept: Array, gone: Array) -> Array:
    # Idle steps write past the end, where they cannot undo a merge.
    n = len(own)
    parent = put(jnp.concatenate([own, own[:1]]), jnp.where(kept == gone, n, gone), kept)[:n]
    return lax.fori_loop(0, max(n - 2, 0).bit_length(), lambda _, up: take(up, up), parent)


def replay_step(
    divergence: InLanes, state: Weighted, kept: Array, gone: Array
) -> tuple[Weighted, tuple[Weighted, Weighted, Centers]]:
    """Make one recorded merge, differentiably. Returns the new state, the pair and its center."""
    p, q = take_pair(state, kept, gone)
    active = kept != gone
    center, converged = divergence.merged(p, q)
    new = select(active, Weighted(p.weight + q.weight, center), p)
    weights = put(state.weight, gone, jnp.where(active, 0, q.weight))
    state = put(Weighted(weights, state.item), kept, new)
    return state, (p, q, Centers(center, converged | ~active))


def from_history(mixture: Screened, history: History, size: int, divergence: InLanes) -> Reduction:
    """The reduction that a history leads to, built anew from the untouched input."""
    labels = labels_of(history, mixture.weights)
    if divergence.associative:
        return from_labels(mixture, labels, size, divergence)

    def step(state: Weighted, merge: History) -> tuple[Weighted, Array]:
        state, (_, _, center) = replay_step(divergence, state, merge.kept, merge.gone)
        return state, center.converged

    start = Weighted(mixture.searchable, mixture.floored)
    end, converged = lax.scan(step, start, history)
    own = slots(labels) + jnp.zeros_like(labels)
    unused = jnp.zeros_like(labels, shape=(size + 1, labels.shape[-1]))
    survivors = put(unused, jnp.where(end.weight > 0, labels, size), own)[:size]
    centers = Centers(take(end.item, survivors), converged.all(0, keepdims=True))
    return from_labels(mixture, labels, size, divergence, centers)
