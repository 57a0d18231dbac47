"""The moves and group averages of the lane layout, in each of their forms."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mixred_jax.families.floors import _squared_gap
from mixred_jax.numerics.groups import Groups, centered
from mixred_jax.numerics.xla.lanes import transposed
from tests.support import quick

pytestmark = pytest.mark.usefixtures("on_the_cpu")


def test_transposing_in_tiles():
    shapes = (16, 50, 4, 3), (3, 4, 50, 16), (1, 104, 9, 9), (9, 9, 104, 1), (8, 1100), (1, 5, 1)
    given = [np.arange(np.prod(shape)).reshape(shape) for shape in shapes]
    for x, found in zip(given, quick(lambda xs: list(map(transposed, xs)))(given), strict=True):
        assert_array_equal(found, x.T)


@pytest.mark.parametrize(("count", "lanes"), [(3, 16), (17, 16), (3, 1)])
def test_centering_is_exact_for_equal_means_and_accurate_far_from_the_origin(count, lanes):
    rng = np.random.default_rng(0)
    weights = rng.uniform(0.1, 1, (40, lanes)).astype("float32")
    labels = rng.permuted(np.tile(np.arange(40, dtype="int32")[:, None] % count, lanes), axis=0)
    equal = np.take_along_axis(rng.normal(size=(count, lanes)), labels, 0)
    means = np.stack([equal, 1e6 + rng.normal(size=equal.shape)]).astype("float32")
    mean, offsets = quick(lambda w, k, x: centered(x, Groups(w, k, count)))(weights, labels, means)
    assert_array_equal(np.take_along_axis(np.asarray(mean)[0], labels, 0), means[0])
    assert_array_equal(np.asarray(offsets)[0], 0)
    shares = (labels[:, None] == labels) * weights.astype("float64")
    expected = means[1] - (shares * means[1]).sum(1) / shares.sum(1)
    assert_allclose(np.asarray(offsets)[1], expected, atol=1e-4)


def test_the_floor_of_point_masses_is_their_median_gap():
    nan = np.nan
    means = np.array([[3, -4, nan, 0, 1], [0, 2, -1, -1, nan], [5, 5, nan, 5, 5]], "float32")
    assert_allclose(jax.device_get(quick(_squared_gap)(means[..., None])).ravel(), [4, 2.25, 1])
