"""The container: weights beside components."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .engine.arguments import require_key
from .engine.arrays import as_floats, broadcast_to, filled, masked_entries, x64_enabled
from .engine.log_weights import far_logs_of, from_logs, is_far, namespace, no_far_logs, to_logs
from .engine.precision import float32_loss, is_truncated, out_of_float32, refuse
from .engine.protocols import Row
from .engine.rounding import on_host_if_small, rounded_row
from .engine.screening import Screened
from .families import Family
from .families.base import evaluate, screened_rows
from .families.moments import mixture_covariance, mixture_mean
from .families.weighted_sums import log_mixture_density, mixture_sample
from .numerics.elementary import ratio
from .numerics.indexing import Index, indexed, iterated
from .numerics.types import ArrayInput, Shape, UserArray, UserTree
from .numerics.xla.compiled import bounded_jit
from .numerics.xla.settings import own_settings


class Mixture(eqx.Module):
    """A batch of mixtures, ``weights[..., n]`` on components with the batch shape ``[..., n]``.

    The leading axes of the two broadcast. Weights need not sum to 1. A weight of zero marks a slot
    as absent, whatever its parameters hold. A mixture made by `from_log_weights` also keeps the
    logs of weights that underflow or overflow; read them from `log_weights`.

    Examples:
        >>> from mixred_jax import Gaussian
        >>> mixture = Mixture([1.0, 3.0], Gaussian([[0.0], [5.0]], [[[1.0]], [[2.0]]]))
        >>> mixture.normalized.weights.tolist()
        [0.25, 0.75]
    """

    weights: Array
    components: UserTree
    far_logs: Array = eqx.field(repr=False)

    __getattribute__ = object.__getattribute__  # see `Family`

    def __init__(
        self, weights: ArrayInput, components: Family, *, far_logs: UserArray = None
    ) -> None:
        if not isinstance(components, Family):
            raise TypeError(
                "The components must be a family such as Gaussian(mean, covariance), "
                f"not {type(components).__name__}."
            )
        floats, like = as_floats(weights, np.empty(0, dtype := components.dtype), masks=True)
        if like.dtype != dtype and x64_enabled():
            components = jax.tree.map(lambda x: as_floats(x, like, masks=True)[0], components)
        shape, own = _common_shape(floats.shape, components), components.batch_shape
        weights = broadcast_to(filled(floats, 0), shape)
        if shape != own:
            components = jax.tree.map(
                lambda x: broadcast_to(x, shape + x.shape[len(own) :]), components
            )
        leaves, structure = jax.tree.flatten(components)
        for x in filter(np.ma.isMaskedArray, leaves):
            weights = namespace(weights).where(masked_entries(x, len(shape)), 0, weights)
        # Always a new object, since `float32_loss` knows components by their identity.
        components = jax.tree.unflatten(structure, [filled(x, np.nan) for x in leaves])
        fits = far_logs is not None and far_logs.shape == shape  # as from `dataclasses.replace`
        far_logs = far_logs if fits else no_far_logs(weights)
        vars(self).update(weights=weights, components=components, far_logs=far_logs)
        self.checked()

    def checked(self) -> Self:
        """The same mixtures, unless JAX's float32 cannot hold them."""
        if (loss := float32_loss(self)) and loss.fatal:
            refuse(loss)
        return self

    def __setstate__(self, state: dict[str, UserTree]) -> None:
        vars(self).update({"far_logs": no_far_logs(state["weights"])} | state)

    @classmethod
    def unchecked(
        cls, weights: UserArray, components: UserTree, far_logs: UserArray = None
    ) -> Self:
        """A mixture of exactly these leaves, in whatever layout; kernels build results with it."""
        mixture = object.__new__(cls)
        far_logs = no_far_logs(weights) if far_logs is None else far_logs
        vars(mixture).update(weights=weights, components=components, far_logs=far_logs)
        return mixture

    @classmethod
    @own_settings()
    def from_log_weights(
        cls, log_weights: ArrayLike, components: Family, *, normalize: bool
    ) -> Self:
        """Build a mixture from the logs of its weights, where ``-inf`` marks an absent slot.

        The logs may have any range. `log_prob`, `normalized`, `concatenate`, `multiply`, `prune`,
        `reduce` and `tracking.reduce` keep them. With ``normalize`` the weights sum to 1.

        Examples:
            >>> from mixred_jax import Poisson
            >>> rates = Poisson([1.0, 2.0])
            >>> mixture = Mixture.from_log_weights([0.0, -900.0], rates, normalize=False)
            >>> mixture.weights.tolist(), mixture.log_weights.tolist()
            ([1.0, 0.0], [0.0, -900.0])
        """
        like = np.empty(0, getattr(components, "dtype", "float32"))
        logs = filled(as_floats(log_weights, like, masks=True)[0], -np.inf)
        xp = namespace(logs)
        # First with a weight of 1 for what is present, which settles the shapes and the masks.
        present = cls(xp.where(logs == -np.inf, 0, 1).astype(logs.dtype), components)
        xp = namespace(present.weights)
        logs = xp.where(present.weights > 0, logs, -np.inf)
        weights, far_logs = from_logs(_split_off_mass(logs)[0] if normalize else logs)
        return cls.unchecked(weights, copy.copy(present.components), far_logs).checked()

    @property
    def batch_shape(self) -> Shape:
        return self.weights.shape[:-1]

    @property
    def slots(self) -> int:
        """``n``, the number of components with the padding counted."""
        return self.weights.shape[-1]

    @property
    def parts(self) -> tuple[Array, UserTree]:
        return self.weights, self.components

    @property
    def mass(self) -> Array:
        """The total weight of each mixture."""
        return _mass(self.weights)

    @property
    def log_weights(self) -> Array:
        """The log of each weight, at any range; ``-inf`` where a slot is absent."""
        return _log_weights(self.weights, self._all_far_logs())

    @property
    def log_mass(self) -> Array:
        """The log of `mass`, at any range."""
        return _log_mass(self.weights, self._all_far_logs())

    @property
    def normalized(self) -> Self:
        """The same mixtures with a mass of 1. An empty one stays empty."""
        weights, far_logs = _normalized(self.weights, self._all_far_logs())
        return self.unchecked(weights, self.components, far_logs)

    @property
    def mean(self) -> UserTree:
        """The mean of the normalised mixture: NaN if that is empty, and a tuple for a product."""
        return self._moment(mixture_mean)

    @property
    def covariance(self) -> UserTree:
        """Like `mean`. It is ``[..., d, d]`` for Gaussians, and the variance for scalars."""
        return self._moment(mixture_covariance)

    def _all_far_logs(self) -> UserArray:
        """The far logs, or those of float64 weights that JAX's float32 would take for zero."""
        far_logs, weights = far_logs_of(self), self.weights
        is_plain_on_host = far_logs is None and isinstance(weights, np.ndarray)
        if is_plain_on_host and is_truncated(weights) and out_of_float32(np.asarray(weights)).any():
            return from_logs(to_logs(weights, None))[1]
        return far_logs

    def _moment(self, moment: Callable[[Family, Array], UserTree]) -> UserTree:
        return evaluate(lambda: _moment(moment, self._screened()), self)

    def _screened(self, points: int = 1) -> Screened:
        """The checked components, in more or fewer slots, so that lengths share compiled code."""
        row = Row(self.weights, self.components, self._all_far_logs())
        try:
            rounded = rounded_row(row, points * self.components.numbers)
            return screened_rows(rounded, "mixture", keeps_logs=True)
        except ValueError:  # again, so that the error names the caller's own slot
            return screened_rows(row, "mixture", keeps_logs=True)

    def __getitem__(self, index: Index) -> Self:
        """Index the batch axes."""
        return indexed(self, index, self.batch_shape)

    def __iter__(self) -> Iterator[Self]:
        """Go along the first batch axis."""
        return iterated(self, self.batch_shape)

    def log_prob(self, x: UserTree) -> Array:
        """The log of the weighted sum of the densities, not divided by the mass.

        The leading axes of ``x`` broadcast against the batch. A singular component is evaluated
        with its floor.
        """
        x = self.components.as_sample(x, against_components=True)

        def density() -> Array:
            screened = self._screened(jax.tree.leaves(x)[0].size)
            logs = screened.logs and screened.logs.values
            return log_mixture_density(screened.weights, screened.floored, x, logs)

        return evaluate(density, self, x)

    def sample(self, key: Array, shape: Shape | int = ()) -> UserTree:
        """Draws from the normalised mixtures, with the leading axes ``shape + batch_shape``.

        An empty mixture gives NaN.
        """
        require_key(key)
        axes = (shape,) if isinstance(shape, int | np.integer) else tuple(shape)

        def draws() -> UserTree:
            screened = self._screened()
            return mixture_sample(
                key, screened.weights, (screened.components, screened.floored), axes
            )

        return evaluate(draws, self)


def _split_off_mass(logs: UserArray) -> tuple[UserArray, UserArray]:
    """The normalised logs, and the log of the mass. NumPy's keep their digits, on the host."""
    xp = namespace(logs)
    top = (jax.lax.stop_gradient(logs) if xp is jnp else logs).max(-1, keepdims=True)
    with np.errstate(invalid="ignore"):
        logs = logs - xp.where(top > -np.inf, top, 0)
        mass = xp.exp(logs).sum(-1, keepdims=True)
        rest = xp.log(xp.where(mass == 0, 1, mass))
        return logs - rest, (top + rest)[..., 0]


_log_weights = on_host_if_small(to_logs)


@on_host_if_small
def _mass(weights: UserArray) -> UserArray:
    return weights.sum(-1)


@on_host_if_small
def _log_mass(weights: UserArray, far_logs: UserArray) -> UserArray:
    return _split_off_mass(to_logs(weights, far_logs))[1]


@on_host_if_small
def _normalized(weights: UserArray, far_logs: UserArray) -> tuple[UserArray, UserArray]:
    xp = namespace(weights, far_logs)
    in_use = far_logs is not None and is_far(weights, far_logs).any(-1, keepdims=True)
    plain = xp.where(in_use, 0, weights)
    # The absolute value keeps negative weights negative, so that they are still refused.
    scale = abs(plain.sum(-1, keepdims=True))
    plain = xp.where(scale == 0, plain, ratio(plain, scale) if xp is jnp else plain / scale)
    if far_logs is None:
        return plain, None
    weights, far_logs = from_logs(_split_off_mass(to_logs(weights, far_logs))[0])
    return xp.where(in_use, weights, plain), xp.where(in_use, far_logs, 0)


@functools.partial(bounded_jit, static_argnums=(0,))
def _moment(moment: Callable[[Family, Array], UserTree], mixture: Screened) -> UserTree:
    return moment(mixture.components, mixture.weights / mixture.weights.sum(-1, keepdims=True))


def _common_shape(shape: Shape, components: Family) -> Shape:
    own = components.batch_shape
    if shape == own and shape and shape[-1]:
        return shape
    problem = f"The shapes do not fit: weights {shape}, and components with the batch shape {own}."
    if not shape or not own or shape[-1] != own[-1]:
        raise ValueError(f"{problem} Both must end in the number of components.")
    if shape[-1] == 0:
        raise ValueError(f"{problem} A mixture needs a slot; an empty one has a weight of zero.")
    try:
        return np.broadcast_shapes(shape, own)
    except ValueError:
        raise ValueError(f"{problem} Their leading axes must broadcast.") from None
