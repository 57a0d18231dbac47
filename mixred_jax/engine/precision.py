"""Float64 input while JAX's float64 is off, when JAX would truncate it without a word.

Where that would change the answer, an eager call computes in float64, and a traced one refuses. A
`Mixture` that float32 cannot even hold is refused when it is built, since it could be passed to a
user's ``jax.jit``, whose truncation no verb can see.
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ..numerics.types import UserArray, UserTree
from ..numerics.xla.dispatch import is_eager
from ..numerics.xla.settings import own_settings
from .arrays import x64_enabled
from .log_weights import FAR, far_logs_of, to_logs
from .protocols import Loss, MixtureLike

Outcome = TypeVar("Outcome")

X64_ADVICE = (
    "JAX computes in float32 unless told otherwise: call "
    'jax.config.update("jax_enable_x64", True), or rescale and cast the arrays yourself'
)
#: The share of a standard deviation by which float32 may move a mean or a sample.
LARGEST_SHIFT = 0.01
FLOAT32 = np.finfo(np.float32)
_FLOAT64 = np.dtype(np.float64)

# The components that float32 is known to suit, by identity, so that each is examined once.
_harmless: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def is_truncated(tree: UserTree) -> bool:
    """Whether JAX is about to cut any of these arrays down to float32."""
    return not x64_enabled() and _FLOAT64 in [x.dtype for x in jax.tree.leaves(tree)]


def is_traced(tree: UserTree) -> bool:
    if type(tree) is np.ndarray:
        return False
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def out_of_float32(x: np.ndarray) -> np.ndarray:
    size = np.abs(x)
    return ((size > 0) & (size < FLOAT32.tiny)) | ((size > FLOAT32.max) & (size < np.inf))


def is_ordinary(x: np.ndarray) -> bool:
    """Whether all entries are positive and far within float32's range, which is quick to see."""
    return np.count_nonzero((x > 1e-20) & (x < 1e20)) == x.size


def rounding(x: np.ndarray) -> np.ndarray:
    """How far float32 moves each entry."""
    return np.abs(x.astype(np.float32) - x)


def moves_beside_their_spread(x: np.ndarray, axes: int | tuple[int, ...]) -> np.ndarray:
    """Where float32 moves samples by over 1% of their standard deviation along ``axes``."""
    if not x.size:
        return np.zeros(x.shape, bool)
    with np.errstate(all="ignore"):
        known = np.ma.masked_invalid(x)
        spread, size = (
            y.filled(0)
            for y in (known.std(axes, keepdims=True), abs(known).max(axes, keepdims=True))
        )
        # The spread of equal samples is rounding.
        return (rounding(x) > LARGEST_SHIFT * spread) & (spread > 1e-13 * size)


def worst(losses: Iterable[Loss | None]) -> Loss | None:
    """The first fatal loss that applies anywhere, or else the first that applies."""
    with np.errstate(all="ignore"):
        real = [loss for loss in losses if loss and loss.where.any()]
    return max(real, key=lambda loss: loss.fatal, default=None)


def float32_loss(mixture: MixtureLike) -> Loss | None:
    """What truncation would do to mixtures in the users' layout."""
    weights, components = mixture.weights, mixture.components
    if x64_enabled() or id(components) in _harmless or not is_truncated((weights, components)):
        return None
    loss = worst(_losses(weights, components, far_logs_of(mixture)))
    if loss is None and not is_traced(weights):
        _harmless[id(components)] = components
    return loss


def joint_loss(mixtures: Collection[MixtureLike]) -> Loss | None:
    """`float32_loss` for the operands of one call."""
    losses = list(map(float32_loss, mixtures))
    if not any(losses) or (loss := worst(losses)) is None:
        return None
    # What is float32 already needs float32's floor, so the others take it too.
    is_wide = loss.fatal or all(is_truncated(m.components) for m in mixtures)
    return loss if is_wide else None


def _losses(weights: UserArray, components: UserTree, far_logs: UserArray) -> Iterator[Loss]:
    if far_logs is not None and not is_traced((weights, far_logs)):
        logs = to_logs(np.asarray(weights), np.asarray(far_logs))
        live, heavy = logs > -np.inf, logs > logs.max(-1, keepdims=True) - FAR
        cause = "float32 would change the weight by over 1%, since its log is so large"
        yield Loss(cause, heavy & (rounding(logs) > LARGEST_SHIFT))
    elif not is_traced(weights):
        weights = np.asarray(weights)
        live, mass = weights > 0, weights.sum(-1, keepdims=True)
        if not is_ordinary(mass):
            vanishing = np.where(live & (weights < FLOAT32.tiny), weights, 0)
            lost = (vanishing.sum(-1, keepdims=True) > FLOAT32.eps * mass) & (vanishing > 0)
            lost |= (mass > FLOAT32.max) & (mass < np.inf)
            yield Loss("the mass is outside float32's range", lost)
    else:
        live = np.ones(weights.shape, bool)
    leaves, structure = jax.tree.flatten(components)
    if is_truncated(leaves):
        yield from jax.tree.unflatten(structure, map(_known, leaves)).float32_losses(live)


def _known(x: UserArray) -> np.ndarray:
    # A traced parameter is float32 already, and unknown. NaN fails every comparison.
    return np.broadcast_to(np.float32("nan"), x.shape) if is_traced(x) else np.asarray(x)


def refuse(loss: Loss, name: str = "mixture") -> NoReturn:
    *index, slot = map(int, np.argwhere(np.atleast_1d(loss.where))[0])
    place = f" {index}" if index else ""
    entry = "point" if name == "points" else "component"
    raise ValueError(f"In {name}{place}, {entry} {slot}, {loss.cause}. {X64_ADVICE}.")


def with_enough_digits(
    compute: Callable[[], Outcome], loss: Loss | None, name: str = "components"
) -> Outcome:
    """``compute()``, in float64 if its input would suffer a ``loss``.

    After a fatal loss the result is NumPy's float64, which JAX's own would not stay. Otherwise it
    is float32, as it is without a loss.
    """
    if loss is None or not (is_eager() or loss.fatal):
        return compute()
    if not is_eager():
        refuse(loss, name)
    with own_settings():
        result = in_float64(compute)
        return result if loss.fatal else jax.tree.map(jnp.asarray, result)


def in_float64(compute: Callable[[], Outcome]) -> Outcome:
    """``compute()`` with JAX's float64 on, and its result on the host. For eager calls."""
    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, jax.block_until_ready(compute()))
