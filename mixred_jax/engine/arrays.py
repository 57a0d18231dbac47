"""From arrays as people hold them to NumPy and JAX arrays of one floating-point type."""

import jax
import jax.numpy as jnp
import numpy as np

from ..numerics.types import ArrayInput, Shape, UserArray


def as_array(value: ArrayInput) -> UserArray:
    """A JAX array as it is, and anything else on the host. What is missing stays masked."""
    if type(value) is np.ndarray or isinstance(value, jax.Array):
        return value
    if hasattr(value, "detach"):  # a Torch tensor; NumPy has no bfloat16
        value = value.detach().cpu()
        is_half = value.is_floating_point() and value.element_size() < 4
        return (value.float() if is_half else value).numpy()
    if hasattr(value, "to_numpy") and hasattr(value, "isna"):
        return _from_pandas(value)
    if isinstance(value, list | tuple) and _holds_a_mask(value):
        value = np.ma.stack([as_array(entry) for entry in value])
    return value if np.ma.is_masked(value) else np.asarray(value)


def _holds_a_mask(value: ArrayInput) -> bool:
    if isinstance(value, list | tuple):
        return any(_holds_a_mask(entry) for entry in value if not isinstance(entry, float | int))
    return np.ma.isMaskedArray(value)


def _from_pandas(table: ArrayInput) -> UserArray:
    """``pd.NA`` is a mask. NaN in a plain column is a value, as it is in NumPy."""
    dtypes = list(table.dtypes) if table.ndim == 2 else [table.dtype]
    is_nullable = np.array([hasattr(dtype, "numpy_dtype") for dtype in dtypes])
    if not is_nullable.any():
        is_numeric = all(dtype.kind in "fiub" for dtype in dtypes)
        return table.to_numpy(np.result_type(*dtypes) if is_numeric else None)
    dtype = np.result_type(*(getattr(dtype, "numpy_dtype", dtype) for dtype in dtypes))
    values = table.to_numpy(dtype=dtype, na_value=dtype.type(0))
    nan = np.asarray(table.isna())
    if dtype.kind == "f":
        values = np.where(nan, np.nan, values)
    return as_array(np.ma.array(values, mask=nan & is_nullable))


def _real(value: ArrayInput) -> UserArray:
    x = as_array(value)
    if x.dtype.kind not in "fiub" and not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"Parameters must be real numbers, not {x.dtype}.")
    return x


def as_floats(*values: ArrayInput, masks: bool = False) -> list[UserArray]:
    """Arrays of one floating-point type: the widest that was given, and at least float32.

    NumPy input stays on the host, since ``jax.jit`` moves it in less time than anything else.
    Masked entries become NaN, unless the caller deals with ``masks``.
    """
    arrays = [_real(x) for x in values]
    if x64_enabled():
        typed = (x.dtype for x, raw in zip(arrays, values, strict=True) if hasattr(raw, "shape"))
        widest = max((dtype.itemsize for dtype in typed if dtype.kind not in "iub"), default=8)
        cast = [_cast(x, widest >= 8) for x in arrays]
    else:  # what has more digits than float32 keeps them, until it is known what they are worth
        cast = [_cast(x, _has_more_digits(x)) for x in arrays]
    return cast if masks else [filled(x, np.nan) for x in cast]


def _cast(x: UserArray, is_wide: bool) -> UserArray:
    dtype = np.float64 if is_wide else np.float32
    return x if x.dtype == dtype else x.astype(dtype)


def _has_more_digits(x: UserArray) -> bool:
    if type(x) is not np.ndarray and isinstance(x, jax.Array):
        return x.dtype == np.float64
    return x.dtype.kind in "iu" or x.dtype.itemsize > 4


def filled(x: UserArray, value: float) -> UserArray:
    """``x`` with ``value`` where it is masked."""
    return x.filled(value) if np.ma.isMaskedArray(x) else x


def masked_entries(x: UserArray, rank: int) -> UserArray:
    """Along the first ``rank`` axes, where any entry is masked."""
    if not np.ma.isMaskedArray(x):
        return False
    return np.ma.getmaskarray(x).any(tuple(range(rank, x.ndim)))


def x64_enabled() -> bool:
    return jax.enable_x64.value


def broadcast_to(x: UserArray, shape: Shape) -> UserArray:
    if x.shape == shape:
        return x
    if np.ma.isMaskedArray(x):
        return np.ma.array(broadcast_to(x.data, shape), mask=broadcast_to(x.mask, shape))
    return (jnp if isinstance(x, jax.Array) else np).broadcast_to(x, shape)
