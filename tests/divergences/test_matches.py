"""The cost of matching the moments of Gaussians, in its quick form and where that cancels."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mixred_jax as mr
from tests.support import gaussian_mixture, quick, random_arrays


@pytest.mark.exhaustive
@pytest.mark.parametrize("d", [3, 41])
def test_the_cost_keeps_its_digits_and_its_gradient(d):
    weights, means, covariances = random_arrays(0, (8, 4), d)
    covariances[1], means[1] = covariances[1, 0], means[1] * 1e-9

    def costs(means):
        cost = mr.barycenter(gaussian_mixture(weights, means, covariances)).cost
        return cost.sum(), cost

    slope, cost = quick(jax.grad(costs, has_aux=True))(means)
    shares = weights / weights.sum(-1, keepdims=True)
    gaps = means - np.einsum("bn,bni->bi", shares, means)[:, None]
    spreads = covariances + gaps[..., None] * gaps[..., None, :]
    matched = np.einsum("bn,bnij->bij", shares, spreads)
    pulls = weights[..., None] * np.linalg.solve(matched, gaps.mT).mT
    rises = np.linalg.slogdet(matched)[1][:, None] - np.linalg.slogdet(covariances)[1]
    assert_allclose(cost[0], (weights * rises)[0].sum() / 2, rtol=1e-10)
    assert_allclose(cost[1], (pulls * gaps)[1].sum() / 2, rtol=1e-4)  # of second order in the gaps
    assert_allclose(slope, pulls, rtol=1e-6, atol=1e-18)
