"""What float32 would do to float64 means and covariances. All of it runs on the host."""

import functools
from collections.abc import Iterator

import numpy as np

from ..engine.precision import FLOAT32, LARGEST_SHIFT, is_ordinary, out_of_float32, rounding
from ..engine.protocols import Loss

# The least eigenvalue of a correlation matrix that float32 holds to 1%, and that float64 sees.
_THIN, _SINGULAR = 100 * FLOAT32.eps, 8 * np.finfo(np.float64).eps
_FAR = float(LARGEST_SHIFT / FLOAT32.eps) ** 2  # variances from 0 within which no mean moves
_BLURRED = 3200 * FLOAT32.eps  # for each dimension, the square of ten widths of float32's floor


def axis_losses(mean: np.ndarray, variance: np.ndarray, live: np.ndarray) -> Iterator[Loss]:
    """The losses that show along the axes."""
    if is_ordinary(variance) and not np.count_nonzero(mean * mean > _FAR * variance):
        return
    live = live[..., None]
    if (lost := live & out_of_float32(variance)).any():
        yield Loss("a variance is outside float32's range", lost.any(-1))
    scale = np.sqrt(np.maximum(variance, 0))
    if (live & (scale == 0)).any():
        positive = np.ma.masked_where(~(live & (scale > 0)), scale)
        extent = np.ma.masked_where(~live | np.isnan(mean), mean).ptp(-2, keepdims=True).filled(0)
        usual = np.ma.median(positive, -2, keepdims=True).filled(np.where(extent, extent, np.inf))
        scale = np.where(scale > 0, scale, usual)
    if (moved := live & (rounding(mean) > LARGEST_SHIFT * scale)).any():
        yield Loss(
            "float32 would move the mean by over 1% of its standard deviation", moved.any(-1)
        )


def thinness_losses(mean: np.ndarray, covariance: np.ndarray, live: np.ndarray) -> Iterator[Loss]:
    """The loss of a width that is not along an axis.

    Float32 takes such a component for a singular one, which is ordinary. It is fatal where a
    mixture's thin components are parallel, and apart by more than their width but less than
    float32's floor, since they would fuse.
    """
    if not np.count_nonzero(thin := too_thin(covariance, live)):
        return
    cause = "the covariance is thinner, in a slanted direction, than float32 can hold"
    yield Loss(cause, thin, fatal=False)
    count = np.maximum(thin.sum(-1), 1)[..., None, None]
    pooled = np.where(thin[..., None, None], covariance, 0).sum(-3) / count
    if (parallel := too_thin(pooled, thin.sum(-1) > 1)).any():
        members, (correlation, deviation) = thin[parallel], _correlation(pooled[parallel])
        variances, directions = np.linalg.eigh(correlation)
        across = (mean[parallel] / deviation[:, None]) @ directions
        spread = (
            np.ma.masked_where(~members[..., None] | np.isnan(across), across).ptp(-2).filled(0)
        )
        fused = (spread**2 > variances) & (spread**2 < _BLURRED * mean.shape[-1])
        is_apart = np.zeros_like(parallel)
        is_apart[parallel] = (_is_thin(variances) & fused).any(-1)
        yield Loss(cause, thin & is_apart[..., None])


def too_thin(matrix: np.ndarray, live: np.ndarray) -> np.ndarray:
    """Which live matrices have a width that float64 holds and float32 does not."""
    thin = np.zeros(np.shape(live), bool)
    if matrix.dtype == np.float64 and matrix.shape[-1] > 1 and not _are_all_wide(matrix):
        # A correlation matrix's least eigenvalue is above its determinant over e.
        volume = np.linalg.det(matrix) / matrix.diagonal(0, -2, -1).prod(-1)
        suspect = np.asarray(live & ~(volume > np.e * _THIN))
        correlation = np.nan_to_num(_correlation(matrix[suspect])[0], posinf=0, neginf=0)
        thin[suspect] = _is_thin(np.linalg.eigvalsh(correlation)).any(-1)
    return thin


def _are_all_wide(matrix: np.ndarray) -> bool:
    try:
        np.linalg.cholesky(matrix * _narrowing(matrix.shape[-1]))
    except np.linalg.LinAlgError:
        return False
    return True


@functools.lru_cache(4)
def _narrowing(size: int) -> np.ndarray:
    """The factors that take `_THIN` from each eigenvalue of a matrix's correlations."""
    return 1 - _THIN * np.eye(size)


def _is_thin(eigenvalues: np.ndarray) -> np.ndarray:
    # Only a clean matrix counts: one that was float32 before has eigenvalues of either sign there.
    noise = np.maximum(-4 * eigenvalues[..., :1], _SINGULAR * eigenvalues.shape[-1])
    return (eigenvalues > noise) & (eigenvalues < _THIN)


def _correlation(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    variance = matrix.diagonal(0, -2, -1)
    deviation = np.sqrt(np.where(variance > 0, variance, 1))
    return matrix / deviation[..., None] / deviation[..., None, :], deviation


def sharpness_loss(value: np.ndarray, deviation: np.ndarray, live: np.ndarray) -> Loss:
    """For a parameter that sets the mean, and would move it by its own rounding."""
    cause = "float32 would move the mean by over 1% of its standard deviation"
    return Loss(cause, live & (rounding(value) > LARGEST_SHIFT * deviation))
