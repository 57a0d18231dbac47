"""Mixtures from mixtures: in a batch, side by side, or multiplied."""

import math
from collections.abc import Iterable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .engine.arguments import MAX_SIZE, require_mixture
from .engine.log_weights import from_logs, to_logs
from .engine.rounding import on_host_if_small
from .engine.running import alike, apply
from .engine.screening import Screened
from .families import DiagonalGaussian, Gaussian
from .families.gaussian import LOG_TWO_PI
from .families.operations import rebuilt, unit
from .mixture import Mixture
from .numerics.cholesky import factorize
from .numerics.elementary import interpolated, log
from .numerics.linalg import diagonal, identity, matmul, matvec, symmetrized, transpose
from .numerics.types import Components, UserArray
from .numerics.xla.lanes import expand, flip, select, total
from .numerics.xla.meshes import on_the_mesh
from .numerics.xla.settings import own_settings


def _of_one_kind(given: Iterable[Mixture], verb: str) -> tuple[list[Mixture], ModuleType]:
    """The mixtures in one family and dtype, and NumPy if they all lie on the host, else JAX."""
    mixtures = list(given)
    if not mixtures:
        raise ValueError(f"{verb} needs mixtures of one kind, and got none.")
    for mixture in mixtures:
        require_mixture(mixture, f"entry for {verb}")
    widened = alike(*(m.components for m in mixtures))
    if len(kinds := sorted({components.describe() for components in widened})) > 1:
        raise ValueError(f"{verb} needs mixtures of one kind, and got {' and '.join(kinds)}.")
    pairs = zip(mixtures, widened, strict=True)
    mixtures = [Mixture.unchecked(m.weights, components, m.far_logs) for m, components in pairs]
    on_host = all(isinstance(x, np.ndarray) for x in jax.tree.leaves(mixtures))
    return (mixtures, np) if on_host else (on_the_mesh(mixtures), jnp)


@own_settings()
def stack(mixtures: Iterable[Mixture]) -> Mixture:
    """Join mixtures along a new leading batch axis, padding the shorter ones with zero weights.

    Examples:
        >>> one = Mixture([1.0], DiagonalGaussian([[0.0]], [1.0]))
        >>> two = Mixture([0.5, 0.5], DiagonalGaussian([[1.0], [2.0]], [1.0]))
        >>> stack([one, two]).weights.tolist()
        [[1.0, 0.0], [0.5, 0.5]]
    """
    mixtures, xp = _of_one_kind(mixtures, "stack")
    if len(shapes := sorted({m.batch_shape for m in mixtures})) > 1:
        listed = " and ".join(map(str, shapes))
        raise ValueError(f"stack needs mixtures of one kind, and got the batch shapes {listed}.")
    longest, rank = max(m.slots for m in mixtures), len(shapes[0])
    with jax.ensure_compile_time_eval():
        example = mixtures[0].components[..., :1]
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), example)
        filler = jax.tree.map(np.asarray, flip(unit(flip(zeros))))

    def stacked(fill: UserArray, *leaves: UserArray) -> UserArray:
        def padded(x: UserArray) -> UserArray:
            shape = (*x.shape[:rank], longest - x.shape[rank], *x.shape[rank + 1 :])
            return xp.concatenate([x, xp.broadcast_to(fill, shape).astype(x.dtype)], rank)

        return xp.concatenate([padded(x)[None] for x in leaves])  # `stack` would refuse a mesh

    return jax.tree.map(stacked, Mixture.unchecked(np.zeros(()), filler), *mixtures).checked()


@own_settings()
def concatenate(mixtures: Iterable[Mixture]) -> Mixture:
    """All the components side by side, in order, with their weights as they are.

    The batch shapes broadcast.

    Examples:
        >>> survivors = Mixture([0.9, 0.8], Gaussian([[0.0], [5.0]], [[1.0]]))
        >>> births = Mixture([0.1], Gaussian([[2.0]], [[9.0]]))
        >>> concatenate([survivors, births]).weights.tolist()
        [0.9, 0.8, 0.1]
    """
    mixtures, xp = _of_one_kind(mixtures, "concatenate")
    shapes = [m.batch_shape for m in mixtures]
    try:
        batch = np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"The batch shapes {shapes} do not broadcast.") from None

    def joined(*leaves: UserArray) -> UserArray:
        pairs = zip(leaves, shapes, strict=True)
        wide = [xp.broadcast_to(x, batch + x.shape[len(own) :]) for x, own in pairs]
        return xp.concatenate(wide, len(batch))

    return jax.tree.map(joined, *mixtures).checked()


def multiply(a: Mixture, b: Mixture) -> Mixture:
    """The product of two Gaussian mixtures' densities, as a mixture of ``n * m`` components.

    Slot ``i * m + j`` comes from ``a``'s slot ``i`` and ``b``'s slot ``j``. The mass is the
    integral of the product: for a prior and a likelihood, the evidence. The weights are computed
    as logs and keep them, so hypotheses that lie far apart do not underflow.

    Examples:
        >>> prior = Mixture([0.5, 0.5], Gaussian([[0.0], [100.0]], [[1.0]]))
        >>> posterior = multiply(prior, Mixture([1.0], Gaussian([[2.0]], [[1.0]]))).normalized
        >>> posterior.components.mean.round(6).tolist(), posterior.log_weights.round().tolist()
        ([[1.0], [51.0]], [0.0, -2400.0])
    """
    for name, mixture in ("first factor", a), ("second factor", b):
        require_mixture(mixture, name)
        if not isinstance(mixture.components, Gaussian | DiagonalGaussian):
            kind = mixture.components.describe()
            raise ValueError(f"multiply takes Gaussian mixtures, and the {name} holds {kind}.")
    if (count := a.slots * b.slots) > MAX_SIZE:
        raise ValueError(
            f"The product would have {count:,} components, and the limit is {MAX_SIZE:,}. "
            "Reduce the factors first."
        )
    pairs = apply(_multiply, {"a": a, "b": b}, keeps_logs=True, slot_axes=(("", (0, 1)),))
    return _collapsed(pairs)


@on_host_if_small
def _collapsed(pairs: Mixture) -> Mixture:
    *batch, n, m = pairs.weights.shape
    return jax.tree.map(lambda x: x.reshape(*batch, n * m, *x.shape[len(batch) + 2 :]), pairs)


def _multiply(a: Screened, b: Screened) -> Mixture:
    def logs(x: Screened) -> Array:
        given = to_logs(x.weights, None) if x.logs is None else x.logs.values
        return jnp.where(x.weights > 0, given, -math.inf)

    first, second = expand((a.components, a.floored), -3), expand((b.components, b.floored), -2)
    product = _full_product if isinstance(a.components, Gaussian) else _diagonal_product
    mean, spread, log_overlap = product(*first, *second)
    log_weights = logs(a) + logs(b)[:, None] + log_overlap
    components = rebuilt(a.components, mean, spread)
    components = select(log_weights > -math.inf, components, unit(components))
    weights, far_logs = from_logs(log_weights)
    return Mixture.unchecked(weights, components, far_logs)


def _full_product(
    p: Components, p_floored: Components, q: Components, q_floored: Components
) -> tuple[Array, Array, Array]:
    """A Kalman update in Joseph's form, which stays semidefinite and inverts only the sum."""
    factors = factorize(p_floored.covariance + q_floored.covariance)
    gap, precision = q.mean - p.mean, factors.inverse
    to_q, to_p = matmul(p_floored.covariance, precision), matmul(q_floored.covariance, precision)
    # Each axis steps from the narrower factor, whose gain is the small and accurate one.
    on_q, eye = diagonal(q_floored.covariance) < diagonal(p_floored.covariance), identity(to_q)
    mean = jnp.where(on_q, q.mean - matvec(to_p, gap), p.mean + matvec(to_q, gap))
    to_q, to_p = select(on_q[:, None], (eye - to_p, to_p), (to_q, eye - to_q))
    covariance = matmul(matmul(to_p, p.covariance), transpose(to_p))
    covariance += matmul(matmul(to_q, q.covariance), transpose(to_q))
    misfit = total(matvec(factors.whitener, gap) ** 2) + factors.logdet + len(gap) * LOG_TWO_PI
    return mean, symmetrized(covariance), -misfit / 2


def _diagonal_product(
    p: Components, p_floored: Components, q: Components, q_floored: Components
) -> tuple[Array, Array, Array]:
    gap, both = q.mean - p.mean, p_floored.variance + q_floored.variance
    to_q, to_p = p_floored.variance / both, q_floored.variance / both
    misfit = total(gap**2 / both + log(both) + LOG_TWO_PI)
    return (
        interpolated(p.mean, q.mean, to_p, to_q),
        to_p**2 * p.variance + to_q**2 * q.variance,
        -misfit / 2,
    )
