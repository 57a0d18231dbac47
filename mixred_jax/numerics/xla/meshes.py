"""Keeps a sharded batch where it is: each device works through its own mixtures."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ..types import Shape


def _sharding(x: Any) -> NamedSharding | None:
    """How an array is split over a mesh, if it is and that is known."""
    if isinstance(x, jax.core.Tracer):
        # An automatic sharding is no part of the type, but an eager `grad` still has the array.
        inside = jax.sharding.get_abstract_mesh().manual_axes
        value = None if inside else x.to_concrete_value()
        x = jax.typeof(x) if value is None else value
    sharding = getattr(x, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and any(sharding.spec) else None


def is_on_a_mesh(x: Any) -> bool:
    """Whether an array's type says how it lies on a mesh."""
    return isinstance(x, jax.Array) and not jax.typeof(x).sharding.mesh.empty


def on_the_mesh(tree: Any) -> Any:
    """Replicate constants over an explicit mesh, or ``vmap`` could not join them to its arrays."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.explicit_axes or mesh.manual_axes:
        return tree
    return jax.tree.map(
        lambda x: x if is_on_a_mesh(x) else jax.sharding.reshard(x, PartitionSpec()), tree
    )


def _names(entry: str | tuple[str, ...] | None) -> set[str]:
    return {entry} if isinstance(entry, str) else set(entry or ())


def batch_sharding(operands: Sequence[Any], batch_shapes: Sequence[Shape]) -> NamedSharding | None:
    """How the broadcast batch lies on a mesh, or ``None`` if no operand is split over one.

    Where operands disagree the first decides. A split within a mixture is not kept.
    """
    mesh, rank = None, max(map(len, batch_shapes))
    spec: list[Any] = [None] * rank
    for shape, operand in zip(batch_shapes, operands, strict=True):
        for sharding in filter(None, map(_sharding, jax.tree.leaves(operand))):
            mesh = mesh or sharding.mesh
            for axis, entry in enumerate(sharding.spec[: len(shape)], rank - len(shape)):
                if not spec[axis] and not any(_names(entry) & _names(used) for used in spec):
                    spec[axis] = entry
    return None if mesh is None else NamedSharding(mesh, PartitionSpec(*spec))


def on_each_device(
    function: Callable[[tuple, tuple[Shape, ...]], Any],
    operands: tuple,
    batch_shapes: Sequence[Shape],
    sharding: NamedSharding,
) -> Any:
    """Run ``function(operands, batch_shapes)`` on each device's part of the batch."""
    mesh, whole = sharding.mesh, np.broadcast_shapes(*batch_shapes)

    batch_shapes = [
        s if jax.tree.leaves(x) else () for x, s in zip(operands, batch_shapes, strict=True)
    ]

    def own_spec(shape: Shape) -> PartitionSpec:
        """An operand is whole along the axes that it broadcasts over."""
        axes = enumerate(shape, len(whole) - len(shape))
        return PartitionSpec(*(sharding.spec[k] if size == whole[k] else None for k, size in axes))

    def placed(operand: Any, spec: PartitionSpec) -> Any:
        explicit = (entry if _names(entry) <= set(mesh.explicit_axes) else None for entry in spec)
        return jax.sharding.reshard(operand, NamedSharding(mesh, PartitionSpec(*explicit)))

    def local(*parts: Any) -> Any:
        pairs = zip(parts, batch_shapes, strict=True)
        return function(parts, tuple(s and jax.tree.leaves(x)[0].shape[: len(s)] for x, s in pairs))

    specs = tuple(map(own_spec, batch_shapes))
    # An explicit axis that the batch does not use may belong to an enclosing `vmap`.
    used = set(mesh.auto_axes).union(*map(_names, sharding.spec))
    return jax.shard_map(
        local,
        mesh=mesh,
        in_specs=specs,
        out_specs=sharding.spec,
        axis_names=used or set(mesh.explicit_axes),
        check_vma=False,
    )(*(map(placed, operands, specs) if mesh.explicit_axes else operands))


def varying_alike(tree: Any) -> Any:
    """Within a user's ``shard_map``, give all leaves one type, as loops over them need."""
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(tree)))
    return jax.tree.map(
        lambda x: jax.lax.pcast(x, tuple(axes - _varying_axes(x)), to="varying"), tree
    )


def _varying_axes(x: Any) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying
