"""The arithmetic and the geometric average of densities."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..divergences import ReverseKL, barycenter
from ..divergences.base import Barycenter
from ..engine.arrays import as_floats, filled
from ..engine.log_weights import far_logs_of, from_logs, is_far, namespace
from ..engine.rounding import on_host_if_small
from ..engine.running import apply
from ..engine.screening import Screened
from ..mixture import Mixture
from ..numerics.types import ArrayInput, Components, UserArray
from ..numerics.xla.dispatch import is_eager
from ..numerics.xla.settings import own_settings
from .sources import Sources, pooled, single_components

_SUM_TOLERANCE = 1e-4


def _checked(weights: ArrayInput, count: int, dtype: np.dtype) -> UserArray:
    given = np.full(count, 1 / count, dtype) if weights is None else weights
    array = filled(as_floats(given, np.empty(0, dtype), masks=True)[0], 0)
    if array.shape[-1:] != (count,):
        raise ValueError(f"{count} sources need weights [..., {count}], not {array.shape}.")
    if is_eager() and (bad := ~np.asarray((array >= 0) & (array < np.inf))).any():
        raise ValueError(
            f"The weight of source {np.argwhere(bad)[0, -1]} is negative or not finite."
        )
    return array


@on_host_if_small
def _scaled(
    own: UserArray, far_logs: UserArray | None, weights: UserArray, owner: UserArray
) -> tuple[UserArray, UserArray | None]:
    """The components' weights and far logs, each times the weight of the source that owns it."""
    xp = namespace(own, weights)
    factor = xp.where(weights < 0, np.nan, weights)[..., owner]
    plain = xp.where(factor == 0, 0, own) * factor
    if far_logs is None:
        return plain, None
    far = is_far(own, far_logs) & (factor > 0)
    scaled, logs = from_logs(xp.where(far, far_logs + xp.log(xp.where(far, factor, 1)), 0))
    return xp.where(far, scaled, plain), logs


def _screened(mixture: Screened) -> tuple[Array, Components]:
    """Zeros, which become NaN if the mixture is invalid, and components that are all valid."""
    return jnp.zeros_like(mixture.weights), mixture.components


_added = on_host_if_small(operator.add)


@own_settings()
def arithmetic(sources: Sources, weights: ArrayInput = None) -> Mixture:
    """``sum_s weights[s] * sources[s]``: all the components, in order, with their weights scaled.

    Among all densities ``g`` it minimises ``sum_s weights[s] * KL(sources[s] || g)``. It has as
    many slots as the sources together, so `reduce` usually follows.

    Args:
        sources: A list of mixtures or components, or components with the batch shape ``[..., S]``.
        weights: ``[..., S]``, by default ``1 / S``. They and the sources' masses count as they are.

    Examples:
        >>> from mixred_jax import Gaussian
        >>> two = Mixture([0.5, 0.5], Gaussian([[0.0], [4.0]], [[1.0]]))
        >>> arithmetic([two, Gaussian([1.0], [[2.0]])], [0.8, 0.2]).weights.tolist()
        [0.4, 0.4, 0.2]
    """
    mixture, counts = pooled(sources)
    weights = _checked(weights, len(counts), mixture.components.dtype)
    owner = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    own, far_logs = _scaled(mixture.weights, far_logs_of(mixture), weights, owner)
    average = Mixture(own, mixture.components)
    average = Mixture.unchecked(average.weights, average.components, far_logs)
    invalid, components = apply(
        _screened,
        {"sources": average},
        keeps_logs=True,
        slot_axes=(("", (0,)),),
        sized_by=0,
        passes=0,
    )
    return Mixture.unchecked(_added(own, invalid), components, far_logs)


@own_settings()
def geometric(sources: Sources, weights: ArrayInput = None) -> Barycenter:
    """``prod_s sources[s] ** weights[s] / Z``: for Gaussians, covariance intersection.

    Among all densities ``g`` it minimises ``sum_s weights[s] * KL(g || sources[s])``.

    Args:
        sources: A list of components, or components with the batch shape ``[..., S]``.
        weights: ``[..., S]``, which must sum to 1. By default ``1 / S``.

    Returns:
        The fused ``component``, and as its ``cost`` that minimum, which is ``-log Z``.

    Examples:
        >>> from mixred_jax import Gaussian
        >>> fused = geometric([Gaussian([0.0], [[1.0]]), Gaussian([5.0], [[4.0]])]).component
        >>> round(fused.mean.item(), 6), round(fused.covariance.item(), 6)
        (1.0, 1.6)
    """
    mixture = single_components(sources)
    weights = _checked(weights, mixture.slots, mixture.components.dtype)
    exponents = _exponents(mixture.weights, weights)
    if is_eager() and np.isnan(exponents).any():
        raise ValueError(
            "The weights of a geometric average must sum to 1, over sources that each have a "
            "positive mass."
        )
    return barycenter(Mixture.unchecked(exponents, mixture.components), ReverseKL())


@jax.jit
def _exponents(masses: Array, weights: Array) -> Array:
    on_simplex = jnp.abs(weights.sum(-1, keepdims=True) - 1) <= _SUM_TOLERANCE
    valid = on_simplex & ((masses > 0) | (weights == 0))
    return weights * jnp.where(valid, 1, jnp.nan).astype(weights.dtype)
