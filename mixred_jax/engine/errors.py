"""What an eager call raises or warns of, once the compiled code has found something wrong."""

import enum
import functools
import itertools
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..numerics.types import Components, Shape, UserArray, UserTree
from ..numerics.xla.lanes import expand, flip
from .arguments import Batched
from .log_weights import far_logs_of, in_own_unit, loses_its_mass
from .protocols import MixtureLike, Row
from .results import ConvergenceWarning, RangeWarning
from .screening import find_faults

_PACKAGE = __name__.partition(".")[0]


class Status(enum.IntEnum):
    """The worst that happened to a mixture. A sound call reads this one array, and is done."""

    SOUND = 0
    OUT_OF_RANGE = 1
    NOT_CONVERGED = 2
    NOT_A_NUMBER = 3
    REFUSED = 4

    @classmethod
    def of(cls, accepted: Array, ok: Array, converged: Array, in_range: Array) -> Array:
        failures = [~accepted, ~ok, ~converged, ~in_range]
        return functools.reduce(
            jnp.maximum, (x * np.int32(cls.REFUSED - k) for k, x in enumerate(failures))
        )


def report(
    status: UserArray,
    mixtures: Mapping[str, MixtureLike],
    refusal: Callable[[Shape], str] | None,
    keeps_logs: bool,
) -> None:
    """Raise or warn, for the `Status` of each mixture of an eager call."""
    if not isinstance(status, np.ndarray):  # after a failed allocation, reading would never end
        status = np.asarray(_replicated(status.block_until_ready()))
    if not np.count_nonzero(status):
        return
    if (status == Status.REFUSED).any():
        refuse(mixtures, status != Status.REFUSED, refusal, keeps_logs)
    if (status == Status.NOT_A_NUMBER).any():
        cause = "it passed its checks, but the result holds NaN"
        refuse({}, status != Status.NOT_A_NUMBER, lambda _: cause)
    warn_unless_converged(status != Status.NOT_CONVERGED)
    warn_unless_in_range(status != Status.OUT_OF_RANGE)


def everywhere(flags: UserArray) -> bool:
    """Whether all of a result's flags hold."""
    # After a failed allocation this raises, where reading the array would wait for ever.
    if isinstance(flags, Array) and not flags.block_until_ready().is_fully_addressable:
        return bool(flags.all())
    return bool(np.asarray(flags).all())


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Warn at the line of the user's own code."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames)
    inside = itertools.takewhile(lambda name: name in (_PACKAGE, "contextlib"), packages)
    warnings.warn(message, category, stacklevel=1 + len(list(inside)))


def warn_unless_converged(converged: UserArray) -> None:
    if not everywhere(converged):
        count, size = converged.size - int(converged.sum()), converged.size
        which = f" for {count} of the batch's {size} mixtures" if converged.ndim else ""
        warn(
            f"An iteration did not converge{which}, so the result is the best point that it "
            "reached, and its `converged` is false. Allow more iterations, or a larger tolerance.",
            ConvergenceWarning,
        )


def warn_unless_in_range(in_range: UserArray) -> None:
    if not everywhere(in_range):
        count, size = in_range.size - int(in_range.sum()), in_range.size
        which = f" for {count} of the batch's {size} mixtures" if in_range.ndim else ""
        warn(
            f"A value{which} is outside the floating-point range, and is reported as 0 or inf "
            "(it underflows or overflows). Every choice was made in a unit that holds it. To read "
            "it, turn on jax_enable_x64 and pass float64, rescale the state, or use NISE().",
            RangeWarning,
        )


def refuse(
    mixtures: Mapping[str, MixtureLike],
    ok: UserArray,
    refusal: Callable[[Shape], str] | None,
    keeps_logs: bool = False,
) -> NoReturn:
    """Name the first mixture that is not ``ok``, with the component and the cause."""
    index = tuple(map(int, np.unravel_index(int(ok.argmin()), ok.shape)))
    others = ok.size - int(ok.sum()) - 1
    place = f" {list(index)}" if index else ""
    more = f" {others} more of the batch's {ok.size} mixtures are invalid." if others else ""
    for name, mixture in mixtures.items():
        row = Row(mixture.weights, mixture.components, far_logs_of(mixture))
        weights, components, far_logs = expand(
            flip(entry(Batched(row, row.weights.shape[:-1]), index)), -1
        )
        if far_logs is not None and not keeps_logs and loses_its_mass(weights, far_logs).any():
            raise ValueError(
                f"Invalid {name}{place}: its whole mass underflows or overflows {weights.dtype}, "
                f"and this function needs plain weights. Pass its .normalized.{more}"
            )
        weights = weights if far_logs is None else in_own_unit(weights, far_logs)[0]
        for fault in _listed_faults(weights, components):
            ((cause, where),) = jax.device_get(fault).items()
            if where.any():
                raise ValueError(
                    f"Invalid {name}{place}, component {where.argmax()}: {cause}.{more}"
                )
    reason = refusal(index) if refusal else "the mixtures are not valid together"
    raise ValueError(f"Invalid input{place}: {reason}.{more}")


def entry(operand: Batched, index: Shape) -> UserTree:
    """What an operand holds at an index of the batch that it broadcasts to."""
    shape = operand.batch_shape
    own = tuple(min(k, size - 1) for k, size in zip(index[::-1], shape[::-1], strict=False))[::-1]
    return jax.tree.map(lambda x: np.asarray(_replicated(x))[own], operand.tree)


def _replicated(x: Array) -> Array | np.ndarray:
    sharding = getattr(x, "sharding", None)
    if not isinstance(sharding, jax.sharding.NamedSharding) or x.is_fully_addressable:
        return x
    on_all = sharding.update(spec=jax.sharding.PartitionSpec())
    return np.asarray(jax.jit(lambda x: x, out_shardings=on_all)(x))


@jax.jit
def _listed_faults(weights: Array, components: Components) -> list[dict[str, Array]]:
    # A list, because JAX sorts a dictionary and the first cause is the one to name.
    return [{cause: where} for cause, where in find_faults(weights, components)[0].items()]
