"""Checks mixtures inside compiled code, and hands kernels what is safe to compute with."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..numerics.types import Components
from ..numerics.xla.chunks import choose
from ..numerics.xla.device import fenced, on_cpu
from ..numerics.xla.lanes import (
    expand,
    first,
    fold,
    greatest,
    join,
    over_events,
    pick,
    select,
    take,
    total,
)
from .log_weights import Logs, in_own_unit, loses_its_mass, searchable
from .protocols import Row, examine, lifted, unit
from .results import poison
from .units import Quantity, Scaled


class Screened(NamedTuple):
    """A chunk of mixtures in lanes, with weights ``[n, lanes]``.

    Padding holds copies of a live component, and an invalid mixture has become an empty one, so
    every slot is valid. ``floored`` is what divergences are computed on, and ``components`` is
    what outputs are built from. A kernel that keeps log-weights gets ``logs``, unless the mixtures
    are known to need none.
    """

    weights: Array
    components: Components
    floored: Components
    ok: Array
    logs: Logs | None = None

    def absolute(self, amount: Quantity) -> Quantity:
        """An amount that grows with the weights, such as a cost, in the user's own unit."""
        if self.logs is None:
            return amount
        if isinstance(amount, Scaled):
            return Scaled(amount.value, amount.log_unit + self.logs.log_unit)
        return self.logs.absolute(amount)

    @property
    def searchable(self) -> Array:
        """The weights for a search. Under log-weights they keep only what choices depend on."""
        return searchable(self.weights, self.logs)


def _filled(components: Components, live: Array, ok: Array) -> Components:
    """The components, with one on the mixture's own scale in each slot that is not ``live``."""
    slot = first(live)
    example = take(lax.stop_gradient(components), jnp.minimum(slot, len(live) - 1))
    example = select(slot < len(live), example, unit(example))
    return _chosen(components, expand(example, -2), live, ok)


@fenced
def _chosen(components: Components, example: Components, live: Array, ok: Array) -> Components:
    return select(live, poison(components, ok), example)


def _larger_magnitude(x: Array, y: Array) -> Array:
    return jnp.maximum(abs(x), abs(y))


@fenced
def _magnitude(parameter: Array) -> Array:
    """For each slot, a number that is finite if all of its entries are."""
    largest = functools.partial(fold, _larger_magnitude) if on_cpu() else lambda x: abs(x).max(0)
    return abs(over_events(largest, parameter, 2))


def find_faults(
    weights: Array, components: Components, strength: float = 1.0
) -> tuple[dict, Components]:
    """Each cause of refusal with the slots ``[n, lanes]`` that it applies to, and the floor."""
    live = weights > 0
    faults = {
        "the weight is NaN": jnp.isnan(weights),
        "the weight is negative": weights < 0,
        "the weight is infinite, or the total weight overflows": live
        & (weights == greatest(jnp.where(live, weights, 0)))
        & jnp.isinf(total(jnp.where(live, weights, 0))),
    }
    usable = live
    for name, parameter in components.named_parameters():
        broken = ~jnp.isfinite(_magnitude(parameter))
        faults[f"the {name} holds NaN or infinity"] = live & broken
        usable &= ~broken
    found, lift = examine(components, usable, strength)
    return faults | {cause: usable & where for cause, where in found.items()}, lift


def _verdict(weights: Array, components: Components, strength: float) -> tuple[Array, Components]:
    faults, lift = find_faults(weights, components, strength)
    ok = greatest(jnp.where(functools.reduce(operator.or_, faults.values()), 1.0, 0.0)) == 0
    return ok, jax.tree.map(lambda x: jnp.where(ok, x, 0), lift)


def _usable_weights(row: Row, keeps_logs: bool) -> tuple[Array, Logs | None]:
    if row.far_logs is None:
        return row.weights, None
    weights = row.weights + 0 * row.far_logs  # so that bad input has NaN in every gradient
    if keeps_logs:
        return in_own_unit(weights, row.far_logs)
    return poison(weights, ~loses_its_mass(weights, row.far_logs)), None


def screen(mixtures: Sequence[Row], strength: float, keeps_logs: bool = False) -> list[Screened]:
    """Screen mixtures of one family together, so that they share one floor and one ``ok``."""
    dtype = jnp.result_type(*jax.tree.leaves(mixtures))
    rows = jax.tree.map(lambda x: x.astype(dtype), mixtures)
    usable = [_usable_weights(row, keeps_logs) for row in rows]
    parts = [(w, row.components) for (w, _), row in zip(usable, rows, strict=True)]
    weights, components = join(parts, -2)
    verdict = functools.partial(_verdict, strength=strength)
    ok, lift = choose(verdict, weights, components)

    weights = poison(weights, ok)
    live = weights > 0
    weights, components = jnp.where(live, weights, 0), _filled(components, live, ok)
    whole = weights, components, fenced(lifted)(components, lift)
    screened, start = [], 0
    for part, logs in usable:
        screened.append(
            Screened(*pick(whole, slice(start, start + len(part)), -2), ok, poison(logs, ok))
        )
        start += len(part)
    return screened
