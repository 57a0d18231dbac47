"""Keeps the compiled code of eager calls within bounds.

``jax.jit`` keeps the code of every shape that it has seen. A verb's takes some 20 MB and 275 memory
maps, so a few hundred shapes would end the process.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax

from .unstable import is_eager

Arguments = ParamSpec("Arguments")
Outcome = TypeVar("Outcome")

_KEPT = 40  # shapes of each function


def bounded_jit(
    function: Callable[Arguments, Outcome],
    static_argnums: Sequence[int] = (),
    eager_options: dict[str, Any] | None = None,
) -> Callable[Arguments, Outcome]:
    """``jax.jit`` that forgets the shapes that eager calls have not used for longest.

    ``eager_options`` go to the compiler. jax 0.10 takes those only outside every trace.
    """
    traced, options = jax.jit(function, static_argnums=static_argnums), dict(eager_options or {})

    @functools.lru_cache(_KEPT)
    def compiled(static: tuple, _: Hashable) -> Callable[..., Outcome]:
        # JAX drops the code when the function that it was given is gone.
        def own(*arrays: Any) -> Outcome:
            args = list(arrays)
            for k, value in zip(static_argnums, static, strict=True):
                args.insert(k, value)
            return function(*args)  # type: ignore[call-arg]

        own.__name__ = getattr(function, "__name__", own.__name__)
        return jax.jit(own, compiler_options=dict(options))

    @functools.wraps(function)
    def run(*args: Any) -> Outcome:
        if not is_eager():
            return traced(*args)
        arrays = [x for k, x in enumerate(args) if k not in static_argnums]
        kinds = [(getattr(x, "shape", ()), getattr(x, "dtype", 0)) for x in jax.tree.leaves(arrays)]
        try:
            return compiled(tuple([args[k] for k in static_argnums]), tuple(kinds))(*arrays)
        except jax.errors.JaxRuntimeError as error:
            unknown = [name for name in options if name in str(error)]
            if not unknown:
                raise
        del options[unknown[0]]  # a newer XLA has dropped it
        compiled.cache_clear()
        return run(*args)

    return run  # type: ignore[return-value]
