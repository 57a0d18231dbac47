"""Every part of JAX that we use and that JAX does not promise to keep.

Each has a stand-in, so if a new JAX drops one, the library is slower but still right.
"""

import contextlib
import functools
import importlib
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array


def optional(module: str, name: str) -> Any:
    """``module.name``, or ``None`` if this JAX lacks it."""
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return None


_make_context = optional("jax", "make_user_context")
_trace_state = optional("jax.extend.core", "get_opaque_trace_state")
_untraced = optional("jax.core", "eval_context")
_batched_put = optional("jaxlib.xla_client", "batched_device_put")

#: Puts tags on a call. Tags need a context too, since what is traced within some must differ.
set_xla_metadata = _make_context and optional("jax.experimental.xla_metadata", "set_xla_metadata")


class _FixedContext:
    def __init__(self, value: object) -> None:
        self.value = value

    @contextlib.contextmanager
    def __call__(self, _: object) -> Iterator[None]:
        yield


def jit_context(default: object) -> Any:
    """A setting for ``with``, whose ``value`` is part of ``jax.jit``'s cache key."""
    return _make_context(default_value=default) if _make_context else _FixedContext(default)


def _has_no_jax_caller() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return not any(frame.f_globals.get("__name__", "").startswith("jax.") for frame in frames)


def _eagerness() -> Callable[[], bool]:
    if not (_trace_state and _untraced):
        return _has_no_jax_caller
    with _untraced():
        outside = _trace_state()
    return lambda: _trace_state() == outside


#: Whether no JAX transformation is tracing the caller.
is_eager = _eagerness()


#: Whether XLA builds a routine by linking its ordinary kernels, which may then include a scatter.
LINKS_ROUTINES = jax.__version_info__ >= (0, 12, 1)


def cpu_options(*, quick_to_compile: bool = False) -> dict[str, object]:
    """For XLA's CPU compiler: wide vectors, and no threads within a kernel.

    The older emitters, which later versions lack, compile in 60% of the time. Their code is as
    quick for one mixture, and a tenth slower for a batch.
    """
    options: dict[str, object] = {
        "xla_cpu_prefer_vector_width": 512,
        "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
        # Scratch memory beyond 32 MB is mapped afresh for each call, at a fault for each page.
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    }
    if quick_to_compile and jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def put_beside(arrays: Sequence[np.ndarray | Array], like: Array) -> list[Array]:
    """``jax.device_put`` to the one device of an uncommitted array, in a tenth of the time."""

    def put(x: np.ndarray) -> Array:
        return _batched_put(_type(x.shape, x.dtype), where, [np.asarray(x, order="C")], on, False)

    if _batched_put:
        with contextlib.suppress(TypeError, AttributeError):  # if its signature has changed
            where = like.sharding
            on = list(where.device_set)
            return [put(x) if isinstance(x, np.ndarray) else x for x in arrays]
    return jax.device_put(list(arrays))


@functools.lru_cache(1024)
def _type(shape: tuple[int, ...], dtype: np.dtype) -> object:
    return jax.core.ShapedArray(shape, dtype)


def identity_with_type(name: str, result_type: Callable[[Any], Any]) -> Callable[[Array], Array]:
    """The identity under ``jit``, with a result of another abstract type. It has no derivative."""
    parts = (
        optional("jax.extend.core", "Primitive"),
        optional("jax.interpreters.mlir", "register_lowering"),
        optional("jax.interpreters.batching", "defvectorized"),
    )
    if not all(parts):
        return lambda x: x
    make, register_lowering, register_batching = parts
    primitive = make(name)
    primitive.def_abstract_eval(result_type)
    register_lowering(primitive, lambda _, x: [x])
    register_batching(primitive)
    return primitive.bind
