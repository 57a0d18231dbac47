"""Greedy reduction: merge the cheapest pair until few enough components remain."""

import dataclasses
import functools
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...divergences import KL, Divergence, InLanes
from ...divergences.pairs import all_pairs, scaled_merge_costs
from ...engine.arguments import Batched, require_at_most, require_divergence, size_range
from ...engine.errors import entry
from ...engine.running import apply
from ...engine.screening import Screened
from ...engine.units import Quantity
from ...mixture import Mixture
from ...numerics.types import ArrayInput, Shape
from ...numerics.xla.device import fenced
from ...numerics.xla.lanes import first, least, over_events, slots
from ..results import REDUCTION_AXES, Reduction, from_history, truncated
from .composite import composite_rule
from .curves import recorded_curves, replayed_curves
from .groups import GroupedRule, group_ids, steps_within
from .halting import CostLimit, Criterion, Stop, as_criteria
from .loops import descend, descent_effort
from .merges import Until, packed
from .rules import MergeRule

#: The most components that the exact descent takes. Its time grows as their square.
MAX_COMPONENTS = 131_072
#: The most components for which `merge_costs` builds its matrix.
MAX_MATRIX = 32_768


def rule_for(mixture: Mixture, divergence: Divergence, limit: int = MAX_COMPONENTS) -> MergeRule:
    """The merge rule for a verb's arguments, once they are checked."""
    advice = "The work grows as their square. Use reduce_large, or split it into a batch."
    require_at_most(mixture, limit, "exact merging", advice)
    require_divergence(divergence, mixture.components, merging=True)
    return composite_rule(divergence.in_lanes(), mixture.components)


def reduce_screened(
    mixture: Screened,
    *criteria: Criterion,
    size: int,
    min_size: int,
    rule: MergeRule,
    divergence: InLanes,
    ids: Array | None = None,
    wanted: Array | int | None = None,
) -> Reduction:
    """`reduce` in lanes, to at most ``wanted`` of ``size`` slots.

    With the groups ``ids``, the rule is a `GroupedRule`.
    """
    n, wanted = len(mixture.weights), size if wanted is None else wanted
    required = max(n - wanted, 0) if isinstance(wanted, int) else jnp.maximum(n - wanted, 0)
    halts = bool(criteria) and n > 1
    items = mixture.floored if ids is None else (mixture.floored, ids)
    if halts or isinstance(required, int):
        history = descend(rule, mixture.searchable, items, n - 1 if halts else int(required))
    else:
        history = descend(rule, mixture.searchable, items, n - 1, Until(steps=required))
    allowed = n if ids is None else steps_within(history, ids)
    if halts:
        curves = recorded_curves(mixture, history.cost)
        # The loop prices no merge across groups, and the mixture's spread includes those.
        lacks_spread = ids is not None and not all(isinstance(c, CostLimit) for c in criteria)
        if lacks_spread or any(criterion.needs_replay(divergence) for criterion in criteria):
            curves = replayed_curves(lax.stop_gradient(mixture), history, divergence)[0]
        if mixture.logs is not None:
            curves = curves._replace(log_unit=mixture.logs.log_unit)
        trips = functools.reduce(operator.or_, (criterion.trips(curves) for criterion in criteria))
        steps = jnp.minimum(first(trips & (slots(trips) >= required)), n - min_size)
        history = truncated(history, jnp.minimum(steps, jnp.maximum(allowed, required)))
    reduction = from_history(mixture, history, size, divergence)
    valid = [over_events(least, criterion.threshold >= 0, 1) for criterion in criteria]
    ok = functools.reduce(operator.and_, valid, reduction.ok & (allowed >= required))
    return dataclasses.replace(reduction, ok=ok)


def _reduce_grouped(
    mixture: Screened, ids: Array, *criteria: Criterion, rule: MergeRule, **settings: Any
) -> Reduction:
    return reduce_screened(mixture, *criteria, rule=GroupedRule.around(rule), ids=ids, **settings)


def _refusal(mixture: Mixture, ids: list[Batched], size: int, index: Shape) -> str:
    for operand in ids:
        live = entry(Batched(mixture.log_weights, mixture.batch_shape), index) > -np.inf
        if (count := len(np.unique(entry(operand, index)[live]))) > size:
            return (
                f"it has {count} live groups, which never merge, and size is only {size}. "
                "Raise size, or use tracking.reduce, which drops the lightest groups"
            )
    return "a halting threshold is negative or NaN"


def reduce(
    mixture: Mixture,
    size: int,
    divergence: Divergence = KL(),
    *,
    stop: Stop = None,
    min_size: int = 1,
    groups: ArrayInput | None = None,
) -> Reduction:
    """Merge the cheapest pair of components until ``size`` remain.

    Under `KL` this is Runnalls's algorithm, and it keeps the mass, mean and covariance.

    Args:
        mixture: Any batch of mixtures of up to 131,072 components. Time grows as their square.
        size: The slots of the result. Static under ``jax.jit``.
        divergence: Prices each merge and supplies the merged component.
        stop: With `MaxLoss`, `MaxSlope`, `MaxMergeCost` or a tuple of them, ``size`` is a cap, and
            each mixture goes on merging below it until a criterion trips.
        min_size: Where merging ends if no criterion has tripped. Static.
        groups: Integers ``[..., n]``. Components of different groups never merge, and all groups
            share ``size``. More live groups than ``size`` is bad input.

    Returns:
        A `Reduction`, whose mixture and cost are differentiable at the chosen merges.

    Examples:
        >>> from mixred_jax import Gaussian, MaxMergeCost
        >>> mixture = Mixture([0.2, 0.3, 0.5], Gaussian([[0.0], [0.5], [9.0]], [[1.0]]))
        >>> reduce(mixture, 2).labels.tolist()
        [0, 0, 1]
        >>> int(reduce(mixture, 3, stop=MaxMergeCost(0.1)).size)
        2
        >>> reduce(mixture, 2, groups=[7, 3, 3]).labels.tolist()
        [0, 1, 1]
    """
    size, min_size = size_range(size, min_size)
    rule = rule_for(mixture, divergence)
    ids = [] if groups is None else [group_ids(groups, mixture.slots)]
    return apply(
        _reduce_grouped if ids else reduce_screened,
        {"mixture": mixture},
        [*ids, *(c.as_operand(divergence, mixture.components) for c in as_criteria(stop))],
        keeps_logs=True,
        slot_axes=REDUCTION_AXES,
        effort=functools.partial(descent_effort, rule),
        refusal=functools.partial(_refusal, mixture, ids, size),
        size=size,
        min_size=min_size,
        rule=rule,
        divergence=divergence,
    )


def _merge_costs(mixture: Screened, rule: MergeRule, divergence: InLanes) -> Quantity:
    if divergence.has_unit:
        return scaled_merge_costs(mixture, divergence)
    live = mixture.weights > 0
    # Padding gets a weight, since 0 / 0 would reach the gradient even where it is masked.
    state, unit = packed(rule, mixture.weights, mixture.floored)
    state = state._replace(weight=jnp.where(live, state.weight, 1))
    costs = all_pairs(fenced(lambda p, q: rule.cost(p, q)), state, state) * unit
    is_pair = live & live[:, None] & (slots(costs) < slots(live))
    upper = jnp.where(is_pair & ~(costs < 0), costs, 0)
    return upper + upper.swapaxes(0, 1)


def merge_costs(mixture: Mixture, divergence: Divergence = KL()) -> Array:
    """The pair bounds ``w_i D(q_i || r) + w_j D(q_j || r)``, with ``r`` the pair's barycenter.

    Returns:
        A symmetric ``[..., n, n]`` array, with zeros on the diagonal and against padding.

    Examples:
        >>> from mixred_jax import Gaussian
        >>> costs = merge_costs(Mixture([1.0, 1.0], Gaussian([[-1.0], [1.0]], [[1.0]])))
        >>> round(float(costs[0, 1]), 4)  # log 2
        0.6931
    """
    rule = rule_for(mixture, divergence, MAX_MATRIX)
    return apply(  # type: ignore[return-value]  # the engine multiplies a Scaled out
        _merge_costs,
        {"mixture": mixture},
        divergence=divergence,
        merges=True,
        slot_axes=(("", (0, 0)),),
        holds=lambda n: 4 * n * n,
        rule=rule,
    )
