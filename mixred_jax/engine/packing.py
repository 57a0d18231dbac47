"""Brings a mixture to a shorter or longer row of slots, and results back.

A weight of zero means absent, so a verb's answer does not depend on where its padding lies or on
how much there is. All is in the users' layout.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..numerics.types import UserArray, UserTree
from ..numerics.xla.lanes import IN_BOUNDS, running_total
from .protocols import Row

#: Carries an array between the first mixture's own slots and its packed ones.
Repacker: TypeAlias = Callable[[UserArray, "Packing | Padding"], UserArray]
PerSlot: TypeAlias = bool | Repacker
Over: TypeAlias = tuple[int, ...] | Repacker
#: For each field of a result that has axes of slots after the batch, what each of those runs over:
#: a mixture, by its place among the verb's, or `SIZE`. The field ``""`` is the whole result.
#: A field that is laid out otherwise has the function that restores its leaves.
SlotAxes: TypeAlias = tuple[tuple[str, Over], ...]
SIZE = -1

_SPARSE_FROM = 1024  # slots from which traced code has a second branch for a mostly empty mixture
_SPARSE_SHARE = 8  # that branch has one slot for so many
_LEAST_GAIN = 3  # times shorter that it must be, where the verb names its length


def occupied(weights: UserArray, far_logs: UserArray | None) -> UserArray:
    """The slots that are not padding. Bad weights count, so that they are still refused."""
    return weights != 0 if far_logs is None else (weights != 0) | (far_logs != 0)


class Padding(NamedTuple):
    """How NumPy rows of ``n`` slots, which lie along ``axis``, map to longer ones."""

    n: int
    length: int
    axis: int

    @property
    def source(self) -> np.ndarray:
        return np.minimum(np.arange(self.length), self.n - 1).reshape(*[1] * self.axis, -1)

    @property
    def place(self) -> np.ndarray:
        return np.arange(self.n).reshape(*[1] * self.axis, -1)

    def packed(self, x: UserArray) -> UserArray:
        n, length, axis = self
        if n == length:
            return x
        shape = x.shape
        longer = np.zeros((*shape[:axis], length, *shape[axis + 1 :]), x.dtype)
        longer[(slice(None),) * axis + (slice(n),)] = x
        return longer

    def restored(self, x: UserArray, axis: int) -> UserArray:
        """Undo `packed` along an axis."""
        n, length, _ = self
        return x if n == length else np.asarray(x)[(slice(None),) * axis + (slice(n),)]


class Packing(NamedTuple):
    """How rows of slots ``[..., n]`` map to shorter ones that start with the occupied slots."""

    xp: ModuleType
    source: UserArray  # for each packed slot, where it comes from; for padding, an empty slot
    n: int

    @classmethod
    def on_host(cls, taken: np.ndarray, length: int) -> "Packing | Padding":
        if (n := taken.shape[-1]) <= length:
            return Padding(n, length, taken.ndim - 1)
        return cls(np, np.argsort(~taken, kind="stable")[..., :length], n)

    @classmethod
    def traced(cls, taken: jax.Array, count: jax.Array, length: int) -> "Packing":
        own = jnp.arange(n := taken.shape[-1], dtype=count.dtype)
        # Every empty slot goes past the end, and the one that stays there serves as the padding.
        rows, to = jnp.arange(len(taken))[:, None], jnp.where(taken, count - 1, length)
        source = jnp.zeros_like(count, shape=(len(count), length + 1))
        source = source.at[rows, to].set(own, **IN_BOUNDS)
        is_used = own[:length] < count[:, -1:]
        return cls(jnp, jnp.where(is_used, source[:, :-1], source[:, -1:]), n)

    @property
    def place(self) -> UserArray:
        """For each occupied slot, where it goes."""
        own = np.arange(self.source.shape[-1], dtype=np.int32)
        return self.restored(np.broadcast_to(own, self.source.shape), self.source.ndim - 1)

    @property
    def _index(self) -> tuple[UserArray, ...]:
        return (*np.indices(self.source.shape, sparse=True)[:-1], self.source)

    def packed(self, x: UserArray) -> UserArray:
        return x.at[self._index].get(**IN_BOUNDS) if self.xp is jnp else np.asarray(x)[self._index]

    def restored(self, x: UserArray, axis: int) -> UserArray:
        """Undo `packed` along an axis. Padding gets the label -1, or the value 0."""
        xp, own = self.xp, self.source.ndim - 1
        x = xp.asarray(x).swapaxes(own, axis)
        # A mixture that is not ok is NaN throughout.
        last = x[(slice(None),) * own + (slice(-1, None),)]
        filler = -1 if x.dtype.kind == "i" else xp.where(xp.isnan(last), last, 0)
        whole = xp.full((*x.shape[:own], self.n, *x.shape[own + 1 :]), filler, x.dtype)
        if xp is jnp:
            return whole.at[self._index].set(x, **IN_BOUNDS).swapaxes(own, axis)
        whole[self._index] = x
        return whole.swapaxes(own, axis)


def packed(x: UserArray, per_slot: PerSlot, packing: Packing | Padding) -> UserArray:
    """An operand's leaf, for the packed slots."""
    return per_slot(x, packing) if callable(per_slot) else packing.packed(x) if per_slot else x


def restored(
    x: UserArray, over: Over, packings: Sequence[Packing | Padding], rank: int
) -> UserArray:
    """A result's leaf with ``rank`` batch axes, for the caller's slots."""
    if callable(over):
        return over(x, packings[0])
    for axis, which in enumerate(over, rank):
        x = packings[which].restored(x, axis)
    return x


def leaf_axes(result: UserTree, slot_axes: SlotAxes) -> tuple[Over, ...]:
    """For each leaf of a result, what its axes of slots run over."""
    fields = dict(slot_axes)
    paths = (path for path, _ in jax.tree.leaves_with_path(result))
    names = ("" if "" in fields or not path else getattr(path[0], "name", "") for path in paths)
    return tuple(fields.get(name, ()) for name in names)


def usually_live(size: int) -> int:
    """Room for the live slots of a filter's posterior, when its prior had ``size``."""
    return max(128, 2 * size)


@dataclass(frozen=True)
class SparseShortcut:
    """Under a trace, lets a chunk of long and mostly empty mixtures run as ones of ``length``."""

    slot_axes: SlotAxes
    per_slot: tuple[PerSlot, ...]
    length: int

    @classmethod
    def if_it_pays(
        cls,
        rows: Sequence[Row],
        slot_axes: SlotAxes,
        per_slot: tuple[PerSlot, ...],
        length: int | None,
    ) -> "SparseShortcut | None":
        n = rows[0].weights.shape[-1]
        pays = len(rows) == 1 and n >= (_SPARSE_FROM if length is None else _LEAST_GAIN * length)
        return cls(slot_axes, per_slot, length or n // _SPARSE_SHARE) if pays else None

    def __call__(self, run: Callable[..., tuple], *chunk: UserTree) -> tuple:
        taken = occupied(chunk[0].weights, chunk[0].far_logs)
        count = running_total(taken.T.astype(jnp.int32)).T

        def short() -> tuple:
            packing = Packing.traced(taken, count, self.length)
            pairs = zip(chunk, (True, *self.per_slot), strict=True)
            result, status = run(
                *(jax.tree.map(lambda x, p=p: packed(x, p, packing), tree) for tree, p in pairs)
            )
            leaves, structure = jax.tree.flatten(result)
            for k, over in enumerate(leaf_axes(result, self.slot_axes)):
                if over != (SIZE,):
                    leaves[k] = restored(leaves[k], over, [packing], 1)
            return jax.tree.unflatten(structure, leaves), status

        return lax.cond(count[:, -1].max() <= self.length, short, lambda: run(*chunk))
