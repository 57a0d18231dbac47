"""Weights that are too far from 1 to be held, or multiplied, as plain floats.

Beside its weights a mixture has their *far logs*: the log of each weight beyond ``exp(±FAR)``, and
zero for the others. Every mixture has them, so that one made from logs has the same pytree
structure as a plain one, as a ``scan`` carry needs.
"""

import math
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..numerics.elementary import bits, log
from ..numerics.types import UserArray
from ..numerics.xla.chunks import choose
from ..numerics.xla.device import unless
from ..numerics.xla.lanes import greatest, put, running_total, slots
from ..numerics.xla.meshes import is_on_a_mesh
from .arrays import x64_enabled
from .protocols import MixtureLike

FAR = 40.0  # the product of two weights that are not far fits in float32
_HELD = 80.0  # the logs up to which float32 holds a weight, and a small share of it
_MOST_READ = 2**20  # far logs on a device that are read, to see whether any is in use

# For the search, in shares of the depth from 1 down to the least float: the depth to which weights
# are exact, the widest gap that is kept below it, and where gaps start to shrink towards the end.
_EXACT, _GAP, _KNEE, _END = 0.25, 0.14, 0.7, 0.85


def namespace(*arrays: UserArray) -> ModuleType:
    """JAX's NumPy if any of the arrays is JAX's, and otherwise NumPy."""
    return jnp if any(isinstance(x, Array) for x in arrays) else np


def no_far_logs(weights: UserArray) -> UserArray:
    """The far logs of plain weights. On the host they take no memory, and are known to be zero."""
    if is_on_a_mesh(weights):  # a loop's carry must keep one type
        return jnp.zeros_like(weights)
    return np.ndarray(weights.shape, weights.dtype, bytes(8), strides=(0,) * weights.ndim)


def far_logs_of(mixture: MixtureLike) -> UserArray | None:
    """A mixture's far logs, or ``None`` if it is known to have none."""
    far = getattr(mixture, "far_logs", None)
    if far is None or far.shape != mixture.weights.shape:  # then the weights were replaced
        return None
    if type(far) is np.ndarray and far.size and not any(far.strides):  # as from `no_far_logs`
        return far if far.item(0) else None
    if isinstance(far, jax.core.Tracer):
        return far
    if isinstance(far, Array) and (far.size > _MOST_READ or not far.is_fully_addressable):
        return far
    return far if np.count_nonzero(np.asarray(far)) else None


def is_far(weights: UserArray, far_logs: UserArray) -> UserArray:
    """Where the far log counts. It does not once the weight has been changed without it."""
    xp = namespace(weights, far_logs)
    expected = xp.exp(xp.clip(far_logs, -_HELD, _HELD))
    agrees = abs(xp.clip(weights, math.exp(-_HELD), math.exp(_HELD)) - expected) <= expected / 1024
    return (abs(far_logs) > FAR) & (weights >= 0) & agrees


def from_logs(logs: UserArray) -> tuple[UserArray, UserArray]:
    """Weights, which may underflow or overflow, and their far logs."""
    xp, most = namespace(logs), float(np.log(jnp.finfo(logs.dtype).max)) * (1 - 1e-6)
    most = most if x64_enabled() else min(most, 88.7)  # JAX will cut NumPy's float64 to float32
    weights = xp.where(logs > most, np.inf, xp.exp(xp.where(logs > most, 0, logs)))
    return weights, xp.where((abs(logs) > FAR) & xp.isfinite(logs), logs, 0)


def to_logs(weights: UserArray, far_logs: UserArray | None) -> UserArray:
    """Undo `from_logs`. An absent slot gets ``-inf``, and no gradient."""
    xp = namespace(weights, far_logs)
    far = np.False_ if far_logs is None else is_far(weights, far_logs)
    with np.errstate(invalid="ignore"):
        logs = (log if xp is jnp else np.log)(xp.where(far | (weights == 0), 1, weights))
    logs = xp.where(weights == 0, -np.inf, logs)
    return logs if far_logs is None else xp.where(far, far_logs, logs)


def loses_its_mass(weights: UserArray, far_logs: UserArray) -> UserArray:
    """For mixtures ``[n, ...]``, whether a weight overflows, or one that matters underflows."""
    limits = jnp.finfo(weights.dtype)
    far, heaviest = is_far(weights, far_logs), greatest(weights)
    lost = greatest(jnp.where(far & (weights < limits.tiny), far_logs, -np.inf))
    has_far = greatest(jnp.where(far, 1.0, 0.0)) > 0
    return (lost > jnp.log(heaviest) - FAR) | (has_far & (heaviest == np.inf))


class Logs(NamedTuple):
    """What a kernel that keeps log-weights gets beside the weights ``[n, lanes]``.

    Attributes:
        values: The log of each weight.
        in_use: For each lane, whether any weight is far. If none is, the weights are as they were
            given, and the logs add nothing to them.
        log_unit: For each lane, the log of the unit that the weights are in: the heaviest one's
            where the logs are in use, and otherwise 0.
    """

    values: Array
    in_use: Array
    log_unit: Array

    def absolute(self, amount: Array) -> Array:
        """An amount in the weights' unit, such as a cost, in the user's own."""
        # By two finite factors, so that zero stays zero, in the backward pass too.
        half = jnp.minimum(jnp.exp(self.log_unit / 2), jnp.finfo(amount.dtype).max)
        return lax.optimization_barrier(amount * half) * half


def in_own_unit(weights: Array, far_logs: Array) -> tuple[Array, Logs]:
    """Weights that are positive and finite wherever a log is, and their `Logs`."""
    values, far = to_logs(weights, far_logs), is_far(weights, far_logs)
    in_use = greatest(jnp.where(far, 1.0, 0.0)) > 0
    live = jnp.isfinite(values)
    log_unit = jnp.where(in_use, greatest(jnp.where(live, lax.stop_gradient(values), -np.inf)), 0)
    rescaled = in_use & live
    relative = jnp.exp(jnp.where(rescaled, values - log_unit, 0))
    scaled = jnp.where(rescaled, jnp.maximum(relative, jnp.finfo(weights.dtype).tiny), weights)
    return scaled, Logs(values, in_use, log_unit)


def searchable(weights: Array, logs: Logs | None) -> Array:
    """Weights for a search: all within the float range, in the true order, with near ratios exact.

    A gap too wide for any cost to bridge is narrowed, since its width changes no choice.
    """
    if logs is None:
        return weights
    live = logs.in_use & (weights > 0)
    depth = jnp.where(live, logs.log_unit - logs.values, 0)
    return jnp.where(live, jnp.exp(choose(_rise, depth) - depth), weights)


def _rise(depth: Array) -> Array:
    room = -float(np.log(jnp.finfo(depth.dtype).tiny))
    knee, rest = _KNEE * room, (_END - _KNEE) * room

    deepest = greatest(depth)

    def narrowed() -> Array:
        own = slots(depth) + jnp.zeros_like(depth, jnp.int32)
        keys, order = lax.sort((bits(depth), own), 0, is_stable=False)  # less code than floats
        ordered = lax.bitcast_convert_type(keys, depth.dtype)
        below = jnp.maximum(ordered - _EXACT * room, 0)
        gaps = jnp.minimum(jnp.diff(below, axis=0, prepend=0), _GAP * room)
        new = jnp.minimum(ordered, _EXACT * room) + running_total(gaps)
        beyond = jnp.maximum(new - knee, 0)
        new = put(depth, order, jnp.minimum(new, knee) + rest * beyond / (rest + beyond))
        return jnp.where(deepest > knee, depth - new, 0)

    return unless(deepest.max() <= knee, jnp.zeros_like(depth), narrowed)
