"""Logarithms and ratios that vectorise, keep their range and keep their digits."""

import functools
import math
import operator
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .xla.broadcasting import apart
from .xla.settings import custom_jvp


def epsilon(x: Array) -> float:
    """The spacing of ``x``'s floating-point type at 1."""
    return float(jnp.finfo(x.dtype).eps)


def bits(x: Array) -> Array:
    """Floats seen as integers. Those that are not negative keep their order."""
    return lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")


def power_of_two_below(x: Array) -> Array:
    """For positive ``x``, a scale within a factor of 2 by which division is exact."""
    shift = jnp.finfo(x.dtype).nmant
    return lax.bitcast_convert_type(bits(x) >> shift << shift, x.dtype)


def reciprocal(x: Array) -> Array:
    """``1 / x``. XLA ends a kernel at a plain quotient that is used twice, but not at this one."""
    return apart(1 / x)


def larger(x: Array, y: Array) -> Array:
    """``jnp.maximum`` in one instruction. Where either is NaN, it is ``x``."""
    return jnp.where(y > x, y, x)


def _frexp(x: Array, lowest: float) -> tuple[Array, Array]:
    """``x = mantissa * 2**(exponent - bias)`` with the mantissa from ``lowest`` to twice that."""
    shift = jnp.finfo(x.dtype).nmant
    start, one = (np.asarray(y, x.dtype).view(f"int{8 * x.dtype.itemsize}") for y in (lowest, 1))
    moved = bits(x) if lowest == 1 else bits(x) + (one - start)
    mantissa = lax.bitcast_convert_type((moved & ((1 << shift) - 1)) + start, x.dtype)
    # Unlike a signed shift, this one is a single instruction for 64-bit lanes too.
    return mantissa, lax.shift_right_logical(moved, np.asarray(shift, moved.dtype))


def _atanh_tail(z: Array) -> Array:
    """``2 * (atanh(z) - z)`` to rounding, for ``|z| < 0.18``."""
    square = z * z
    fourth, powers = square * square, range(21 if z.dtype == jnp.float64 else 9, 1, -2)
    # Two series in the fourth power, of which neither waits for the other.
    higher, lower = (jnp.full_like(z, 2 / power) for power in powers[:2])
    for power in powers[2::2]:
        higher, lower = higher * fourth + 2 / power, lower * fourth + 2 / (power - 2)
    return (lower + higher * square) * (square * z)


@custom_jvp
def log_product(factors: Sequence[Array]) -> Array:
    """The log of the product of positive factors, by one series.

    Exponents are summed apart from the mantissas, so the product need not fit in a float; only
    twice each factor after the first must. The series also vectorises in float64, where XLA calls
    the C library once for each element.
    """
    product, exponents = factors[0], []
    for factor in factors[1:]:
        mantissa, exponent = _frexp(product, 1)
        product = mantissa * factor
        exponents.append(exponent)
    mantissa, exponent = _frexp(product, math.sqrt(0.5))
    exponent += sum(exponents, -(jnp.finfo(mantissa.dtype).maxexp - 1) * len(factors))
    z = apart((mantissa - 1) / (mantissa + 1))
    return math.log(2) * exponent.astype(jnp.int32).astype(z.dtype) + (2 * z + _atanh_tail(z))


@log_product.defjvp
def _log_product_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    slopes = (change / factor for factor, change in zip(*primals, *tangents, strict=True))
    return log_product(*primals), functools.reduce(operator.add, slopes)


@custom_jvp
def log(x: Array) -> Array:
    """``jnp.log``, vectorised in float64 too."""
    if x.dtype != jnp.float64:
        return jnp.log(x)
    edge = jnp.where(x == 0, -jnp.inf, jnp.where(x > 0, jnp.inf, jnp.nan))
    return jnp.where((x > 0) & (x < jnp.inf), log_product([x]), edge)


log.defjvps(lambda change, _, x: change / x)


@custom_jvp
def log_gap(x: Array) -> Array:
    """``x - 1 - log(x)``, which is never negative and keeps its digits near 1."""
    z = apart((x - 1) / (x + 1))
    return jnp.where(jnp.abs(z) < 0.17, (x - 1) * z - _atanh_tail(z), x - 1 - log(x))


log_gap.defjvps(lambda change, _, x: change * ((x - 1) / x))


@custom_jvp
def ratio(top: Array, bottom: Array) -> Array:
    """``top / bottom``, and 0 where ``bottom`` is. Its derivative never squares ``bottom``."""
    return jnp.where(bottom == 0, 0, top / bottom)


@ratio.defjvp
def _ratio_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    value, bottom = ratio(*primals), primals[1]
    return value, (tangents[0] - value * tangents[1]) / jnp.where(bottom == 0, jnp.inf, bottom)


@custom_jvp
def split(x: Array, y: Array) -> tuple[Array, Array]:
    """The shares of two weights, by one division. Its derivative never squares their sum."""
    scale = reciprocal(x + y)
    return x * scale, y * scale


@split.defjvp
def _split_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    s, t = split(*primals)
    change = (t * tangents[0] - s * tangents[1]) / (primals[0] + primals[1])
    return (s, t), (change, -change)


def interpolated(a: Array, b: Array, s: Array, t: Array) -> Array:
    """``s a + t b`` for shares, stepping from the heavier end so that equal ends stay put."""
    return jnp.where(s > t, a + t * (b - a), b + s * (a - b))


def weighted(weights: Array, values: Array) -> Array:
    """``weights * values``, where a weight of zero hides an infinite value."""
    return weights * jnp.where(weights > 0, values, 0)


def log_weighted_sum(weights: Array, logs: Array, axis: int) -> Array:
    """``log(sum(weights * exp(logs)))``, differentiable at zero weights and infinities."""
    live = weights != 0
    terms = jnp.where(live, logs + log(jnp.where(live, weights, 1)), -jnp.inf)
    top = lax.stop_gradient(terms.max(axis, keepdims=True))
    rest = apart(jnp.exp(jnp.where(jnp.isinf(top), 0, terms - top))).sum(axis)
    return top.squeeze(axis) + log(rest)
