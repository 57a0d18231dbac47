"""The base of all families: parameters that share leading batch axes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ..engine.arguments import require_key
from ..engine.arrays import as_array, as_floats, broadcast_to
from ..engine.log_weights import far_logs_of
from ..engine.precision import (
    LARGEST_SHIFT,
    float32_loss,
    is_traced,
    is_truncated,
    moves_beside_their_spread,
    out_of_float32,
    rounding,
    with_enough_digits,
    worst,
)
from ..engine.protocols import Loss, MixtureLike, Row
from ..engine.running import apply
from ..engine.screening import Screened
from ..numerics.indexing import indexed, iterated
from ..numerics.types import Shape, UserTree
from ..numerics.xla.compiled import bounded_jit
from ..numerics.xla.dispatch import is_eager
from ..numerics.xla.lanes import flip
from ..numerics.xla.settings import own_settings
from .estimation import checked_estimate
from .operations import entropy, rebuilt, unsupported

#: Anything array-like when a family is built, and an array from then on.
Parameter = Any
Outcome = TypeVar("Outcome")


class Family(eqx.Module):
    """Distributions of one kind, whose parameters share leading batch axes and broadcast on them.

    Attributes:
        event_ranks: How many axes each parameter has for one component. By default none.
        sample_rank: How many axes one sample has.
        flat_base_measure: Whether the density is ``exp(<eta, t(x)> - A(eta))`` with no other
            factor in ``x``, so that a product of densities is in the family.
    """

    event_ranks: ClassVar[tuple[int, ...]] = ()
    sample_rank: ClassVar[int] = 0
    flat_base_measure: ClassVar[bool] = True

    # Equinox wraps each method in a new module on access, which would double a small call's time.
    __getattribute__ = object.__getattribute__

    def __check_init__(self) -> None:
        self._settle()

    def _settle(self) -> None:
        """Check the parameters' shapes, and give them one dtype and one batch shape."""
        names, values = zip(*self.named_parameters(), strict=True)
        arrays = as_floats(*values, masks=True)
        ranks = self._ranks()

        def misfit(reason: str) -> ValueError:
            shapes = ", ".join(f"{name} {x.shape}" for name, x in zip(names, arrays, strict=True))
            kind = type(self).__name__
            return ValueError(f"The shapes of {kind}'s parameters do not fit: {shapes}. {reason}")

        batches, events = [], []
        for x, rank in zip(arrays, ranks, strict=True):
            if x.ndim < rank:
                raise misfit(f"One component needs {ranks} axes.")
            batches.append(x.shape[: x.ndim - rank])
            events.append(x.shape[x.ndim - rank :])
        if complaint := self.event_mismatch(*events):
            raise misfit(complaint)
        try:
            batch = batches[0] if len(set(batches)) == 1 else np.broadcast_shapes(*batches)
        except ValueError:
            raise misfit("Their leading axes must broadcast.") from None
        for name, x, event in zip(names, arrays, events, strict=True):
            object.__setattr__(self, name, broadcast_to(x, batch + event))

    @classmethod
    def unchecked(cls, *values: Parameter) -> Self:
        """Components of exactly these parameters, in whatever layout."""
        return rebuilt(object.__new__(cls), *values)

    def event_mismatch(self, *events: Shape) -> str | None:
        """What is wrong with the shapes of one component's parameters, if anything is."""
        sizes = {size for event in events for size in event}
        return (
            "They must share one dimension of at least 1." if len(sizes) > 1 or 0 in sizes else None
        )

    def float32_losses(self, live: np.ndarray) -> Iterator[Loss]:
        """What the ``live`` ones of these NumPy components could lose in float32."""
        for name, x in self.named_parameters():
            size = np.abs(x).max(tuple(range(live.ndim, x.ndim)))
            yield Loss(f"the {name} is outside float32's range", live & out_of_float32(size))

    def widened_to(self, other: "Family") -> "Family":
        """The same distributions in ``other``'s form, if that is the more general one."""
        return self

    def sample_losses(self, x: UserTree, live: np.ndarray) -> Iterator[Loss]:
        """What `as_sample` points could lose in float32, as the ``live`` components see them."""
        if is_traced(x) or not is_truncated(x):
            return
        x = np.asarray(x)
        event = tuple(range(x.ndim - self.sample_rank, x.ndim))
        points, size = tuple(range(x.ndim - self.sample_rank)), np.abs(x).max(event)
        yield Loss("it is outside float32's range", out_of_float32(size) & (not event or size > 1))
        if is_traced(self):  # the points' own spread is then all that is known of the scale
            moved = moves_beside_their_spread(x, points)
        elif (deviation := (known := jax.tree.map(np.asarray, self)).deviation()) is not None:
            own = np.where(deviation[live] > 0, deviation[live], np.inf)
            moved = np.asarray(rounding(x) > LARGEST_SHIFT * own.min(0, initial=np.inf))
            if moved.any():
                moved &= _is_near_a_sharp_one(x, known.mean[live], own)
        else:
            return
        yield Loss("float32 would move it by over 1% of a standard deviation", moved.any(event))

    def deviation(self) -> np.ndarray | None:
        """The standard deviation of each entry of a sample, for NumPy components that know it."""
        return None

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        return ((name, getattr(self, name)) for name in _parameter_names(type(self)))

    def _ranks(self) -> tuple[int, ...]:
        return self.event_ranks or tuple(0 for _ in self.named_parameters())

    @property
    def batch_shape(self) -> Shape:
        shape = getattr(self, _parameter_names(type(self))[0]).shape
        return shape[: len(shape) - (self.event_ranks or (0,))[0]]

    @property
    def lanes(self) -> Shape:
        """`batch_shape`, for components in the lane layout."""
        return next(self.named_parameters())[1].shape[self._ranks()[0] :]

    @property
    def dtype(self) -> np.dtype:
        return jax.tree.leaves(self)[0].dtype

    @property
    def numbers(self) -> int:
        """How many numbers one component holds."""
        rank = len(self.batch_shape)
        return sum(math.prod(x.shape[rank:]) for _, x in self.named_parameters())

    def describe(self) -> str:
        """The family and its dimension, for messages."""
        rank = len(self.batch_shape)
        sizes = sorted({size for x in jax.tree.leaves(self) for size in x.shape[rank:]})
        return type(self).__name__ + "".join(f" (d = {size})" for size in sizes)

    def __getitem__(self, index: UserTree) -> Self:
        """Index the batch axes."""
        return indexed(self, index, self.batch_shape)

    def __iter__(self) -> Iterator[Self]:
        """Go along the first batch axis."""
        return iterated(self, self.batch_shape)

    def log_prob(self, x: ArrayLike) -> Array:
        """The log density at ``x``, whose leading axes broadcast against the batch."""
        x = self.as_sample(x)
        return evaluate(lambda: log_density(self._screened()[1], x), self._row(), x)

    def sample(self, key: Array, shape: Shape | int = ()) -> UserTree:
        """Independent draws, with the leading axes ``shape + batch_shape``."""
        require_key(key)
        shape = (shape,) if isinstance(shape, int | np.integer) else tuple(shape)
        return evaluate(lambda: _draws(key, self._screened(), shape), self._row())

    def as_sample(self, x: UserTree, *, against_components: bool = False) -> UserTree:
        """``x`` as an array of samples, optionally with an axis for a mixture's components."""
        x = as_array(x)
        rank = len(self.batch_shape)
        size = max(
            (leaf.shape[-1] for leaf in jax.tree.leaves(self) if leaf.ndim > rank), default=0
        )
        event = x.shape[max(x.ndim - self.sample_rank, 0) :]
        if size and event != (size,) * self.sample_rank:
            raise ValueError(
                f"Samples of {self.describe()} must end in the axes {(size,) * self.sample_rank}, "
                f"but their shape is {x.shape}."
            )
        x = as_floats(x, np.empty(0, self.dtype))[0]
        return (
            x.reshape(*x.shape[: x.ndim - self.sample_rank], 1, *event) if against_components else x
        )

    def entropy(self) -> Array:
        """The entropy of each component in nats, where it has a closed form."""
        return evaluate(lambda: _entropy(self._screened()[1]), self._row())

    @classmethod
    def maximum_likelihood(cls, data: UserTree, weights: ArrayLike | None = None) -> Self:
        """The component that fits ``data[..., samples, *event]`` best.

        Args:
            data: Samples along the axis before one sample's own. Earlier axes are a batch.
            weights: ``[..., samples]``, not negative. A zero hides its sample, whatever that holds.
        """
        return checked_estimate(cls, data, weights)

    def _row(self) -> Row:
        return Row.of(self if self.batch_shape else self[None])

    def _screened(self) -> tuple[Self, Self]:
        """The checked components, without and with their floor."""
        screened = screened_rows(self._row(), "components")
        both = screened.components, screened.floored
        return both if self.batch_shape else jax.tree.map(lambda x: x[0], both)

    def log_density(self, x: UserTree) -> Array:
        """`log_prob`, for parameters that are known to be valid. Families override this."""
        unsupported("density", self)

    @classmethod
    def estimate(cls, data: UserTree, shares: Array) -> Self:
        """`maximum_likelihood` for ``shares`` that sum to 1, unchecked. Families override this."""
        raise TypeError(f"{cls.__name__} has no maximum-likelihood estimate.")

    def draw(self, key: Array) -> UserTree:
        """One draw from each component, for valid parameters. Families override this."""
        unsupported("sampler", self)

    def draw_singular(self, key: Array, floored: Self) -> UserTree:
        """`draw`, for a family whose components may be singular."""
        return floored.draw(key)


@functools.cache
def _parameter_names(family: type[Family]) -> list[str]:
    return [field.name for field in dataclasses.fields(family) if not field.metadata.get("static")]


def _is_near_a_sharp_one(x: np.ndarray, means: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    """Whether rounding matters beside the distance to a mean, of the components that feel it."""
    error = rounding(x)
    feels = (np.nanmax(error) > LARGEST_SHIFT * deviations).reshape(len(means), -1).any(1)
    near = np.zeros(x.shape, bool)
    for mean, deviation in zip(means[feels], deviations[feels], strict=True):
        near |= error > LARGEST_SHIFT * np.maximum(deviation, LARGEST_SHIFT * np.abs(x - mean))
    return near


def _as_screened(screened: Screened) -> Screened:
    return screened


def screened_rows(mixture: MixtureLike, name: str, *, keeps_logs: bool = False) -> Screened:
    """Mixtures as kernels would get them, but in the users' layout. Raises on invalid input."""
    return apply(_as_screened, {name: mixture}, passes=0, keeps_logs=keeps_logs)


@own_settings()
def evaluate(
    compute: Callable[[], Outcome], mixture: MixtureLike, points: UserTree = None
) -> Outcome:
    """``compute()`` on components and points, for work that is no kernel of `apply`."""
    loss, name = float32_loss(mixture), "components"
    if points is not None and is_truncated(points) and not (loss and loss.fatal):
        weights = mixture.weights
        live = np.ones(weights.shape, bool) if is_traced(weights) else np.asarray(weights) > 0
        if (far_logs := far_logs_of(mixture)) is not None and not is_traced(far_logs):
            live = live | (np.asarray(far_logs) != 0)
        if moved := worst(mixture.components.sample_losses(points, live)):
            loss, name = moved, "points"
    result = with_enough_digits(compute, loss, name)
    # After a failed allocation this raises, where reading the array would wait for ever.
    return jax.block_until_ready(result) if is_eager() else result


@bounded_jit
def _entropy(components: Family) -> Array:
    return entropy(flip(components)).T


@bounded_jit
def log_density(components: Family, x: UserTree) -> Array:
    return components.log_density(x)


@functools.partial(bounded_jit, static_argnums=(2,))
def _draws(key: Array, both: tuple[Family, Family], shape: Shape) -> UserTree:
    return draw(key, *jax.tree.map(lambda x: jnp.broadcast_to(x, (*shape, *x.shape)), both))


@bounded_jit
def draw(key: Array, components: Family, floored: Family) -> UserTree:
    return components.draw_singular(key, floored)
