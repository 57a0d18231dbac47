"""Tells from a function's primitives whether XLA can compile it into one CPU routine."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import numpy as np
from jax import lax

from ..types import LaneTree
from .device import in_single_kernel, on_cpu, single_kernel
from .unstable import LINKS_ROUTINES

Result = TypeVar("Result")

# XLA ends the process on what a routine cannot hold, so only what is known to work is listed.
_ARITHMETIC = """
    abs add add_any and atan2 bitcast_convert_type cbrt ceil clamp convert_element_type cos digamma
    div eq erf erfc exp exp2 expm1 floor ge gt integer_pow is_finite le lgamma log log1p logistic lt
    max min mul ne neg not or pow reduce_precision rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sqrt square sub tanh xor
"""
_MOVES = """
    broadcast_in_dim concatenate copy dynamic_slice dynamic_update_slice gather iota name
    optimization_barrier pad pvary reshape rev slice split squeeze stack stop_gradient tile
    transpose unstack
"""
_CONTROL = "closed_call cond custom_jvp_call custom_vmap_call jit scan while xla_metadata_value"
_HELD = frozenset((_ARITHMETIC + _MOVES + _CONTROL + " scatter" * LINKS_ROUTINES).split())
_REDUCTIONS = frozenset(f"reduce_{name}" for name in ("and", "max", "min", "or", "sum"))
_LONGEST_REDUCTION = 1024  # numbers; XLA hands larger ones to a library


def _equations(jaxpr: LaneTree) -> Iterator[LaneTree]:
    """Those of a jaxpr and of all that it calls, each jaxpr once."""
    waiting, seen = [jaxpr], set()
    while waiting:
        inner = waiting.pop()
        if isinstance(inner, tuple):
            waiting += inner
        elif hasattr(inner, "eqns") and id(inner) not in seen:
            seen.add(id(inner))
            for equation in inner.eqns:
                waiting += equation.params.values()
                yield equation


def _is_held(equation: LaneTree) -> bool:
    name = equation.primitive.name
    if name in _REDUCTIONS:
        return math.prod(equation.invars[0].aval.shape) <= _LONGEST_REDUCTION
    return name in _HELD


class _RefusedError(Exception):
    """Ends the attempt to trace a routine."""


def keep_out_of_routines() -> None:
    """Make an `as_routine` around the caller run it as it is, without tracing all of it twice."""
    if in_single_kernel():
        raise _RefusedError


def with_loops_rolled(function: Callable[..., Result]) -> Callable[..., Result]:
    """Within a routine, ``function`` as one of its own in which LLVM unrolls no loop.

    It would unroll a loop over one vector and leave it scalar, which takes twice as long. XLA
    turns that off for a scatter, and so for the whole of a routine that it links one into. The
    outer routine would not do: XLA splits one whose loop has large kernels to run side by side.
    """

    def with_a_scatter(*args: LaneTree) -> Result:
        (first, *rest), structure = jax.tree.flatten(function(*args))
        corner = (np.zeros(2, np.int32),) * first.ndim
        return jax.tree.unflatten(structure, [first.at[corner].set(first[corner]), *rest])

    return single_kernel(with_a_scatter) if LINKS_ROUTINES and in_single_kernel() else function


def as_routine(function: Callable[..., Result], *args: LaneTree) -> Result:
    """``function(*args)``, as a `single_kernel` if one can hold it.

    The function must use all of its arguments and close over no array.
    """
    routine = single_kernel(function)
    with contextlib.suppress(_RefusedError):
        if on_cpu() and all(map(_is_held, _equations(jax.make_jaxpr(routine)(*args)))):
            # XLA would move a constant argument into the routine, and then abort as it is unused.
            return routine(*lax.optimization_barrier(args))
    return function(*args)
