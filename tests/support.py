"""Inputs and plain NumPy oracles that the tests share. Nothing here calls a kernel."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import mixred_jax as mr

DATA = Path(__file__).parent / "data"
OUTSIDE_DATA = Path(__file__).parents[2] / "shared" / "data"
THESIS = json.loads((DATA / "thesis_results.json").read_text())
REFERENCE = json.loads((DATA / "reference_values.json").read_text())


_UNOPTIMISED = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
if jax.__version_info__ < (0, 11):
    _UNOPTIMISED["xla_cpu_use_fusion_emitters"] = False


def quick(function, **options):
    """``jax.jit`` that compiles in a third of the time, for tests of tiny inputs."""
    return jax.jit(function, compiler_options=_UNOPTIMISED, **options)


def cpu_mesh(kind=jax.sharding.AxisType.Explicit, **sizes):
    """A mesh of the four CPU devices, which a host with an accelerator has too."""
    sizes = sizes or {"batch": 4}
    kinds = (kind,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), kinds, devices=jax.devices("cpu"))


def outside_data(name):
    """A data set that may not be shipped with the project; the test skips where it is absent."""
    path = OUTSIDE_DATA / f"{name}.npz"
    if not path.exists():
        pytest.skip(f"{name} is not on this machine")
    return dict(np.load(path))


def gaussian_mixture(weights, means, covariances):
    return mr.Mixture(weights, mr.Gaussian(means, covariances))


def arrays(mixture):
    """Weights, means and covariances in float64."""
    parts = mixture.weights, mixture.components.mean, mixture.components.covariance
    return tuple(np.asarray(x, np.float64) for x in parts)


def random_arrays(seed, shape, d, dtype="float64", spread=3.0):
    """Generic weights, means and covariances, where ``shape`` is the batch shape and then n."""
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(*shape, d, d + 4))
    weights, means = rng.uniform(0.05, 1, shape), rng.uniform(-spread, spread, (*shape, d))
    return tuple(x.astype(dtype) for x in (weights, means, root @ root.swapaxes(-1, -2) / (d + 4)))


def random_mixture(seed, shape, d, dtype="float64", spread=3.0):
    return gaussian_mixture(*random_arrays(seed, shape, d, dtype, spread))


def crouse():
    weights, means, variances = (
        np.array(THESIS["crouse"][key]) for key in ("weights", "means", "variances")
    )
    return gaussian_mixture(weights, means[:, None], variances[:, None, None])


def moments(weights, means, covariances):
    """The mass, mean and covariance of one mixture, whatever its padding holds."""
    live = weights > 0
    w, mu, cov = (np.asarray(x, np.float64)[live] for x in (weights, means, covariances))
    shares = w / w.sum()
    mean = mu[0] + shares @ (mu - mu[0])
    spread = cov + (mu - mean)[:, :, None] * (mu - mean)[:, None]
    covariance = np.tensordot(shares, spread, 1)
    return w.sum(), mean, (covariance + covariance.T) / 2


def gaussian_kl(mean_p, cov_p, mean_q, cov_q):
    gap = (mean_p - mean_q)[..., None]
    trace = np.trace(np.linalg.solve(cov_q, cov_p + gap * gap.swapaxes(-1, -2)), 0, -1, -2)
    logs = np.linalg.slogdet(cov_q)[1] - np.linalg.slogdet(cov_p)[1]
    return (trace - gap.shape[-2] + logs) / 2


def runnalls(weights, means, covariances, size, diagonal=False):
    """Runnalls's algorithm on one mixture: the labels, and the cost of each step."""
    w, mu, cov = (np.array(x, np.float64) for x in (weights, means, covariances))
    n, live = len(w), w > 0
    owner, steps = np.where(live, np.arange(n), -1), []
    keep = np.eye(mu.shape[1]) if diagonal else 1
    logdet = np.array(
        [np.linalg.slogdet(c)[1] if alive else 0 for c, alive in zip(cov, live, strict=True)]
    )

    def merged(i, others):
        t = (w[others] / (w[i] + w[others]))[:, None, None]
        gap = (mu[others] - mu[i])[:, :, None]
        spread = (1 - t) * cov[i] + t * cov[others] + t * (1 - t) * gap * gap.swapaxes(1, 2)
        return mu[i] + (t * gap)[:, :, 0], spread * keep

    def price(i, others):
        after = np.linalg.slogdet(merged(i, others)[1])[1]
        rise = w[i] * (after - logdet[i]) + w[others] * (after - logdet[others])
        costs[i, others] = costs[others, i] = rise / 2

    costs = np.full((n, n), np.inf)
    for i in np.flatnonzero(live):
        price(i, np.flatnonzero(live[:i]))
    while live.sum() > size:
        i, j = np.unravel_index(costs.argmin(), costs.shape)
        steps.append(costs[i, j])
        mu[i], cov[i] = (x[0] for x in merged(i, [j]))
        w[i] += w[j]
        logdet[i] = np.linalg.slogdet(cov[i])[1]
        live[j], owner[owner == j], costs[j], costs[:, j] = False, i, np.inf, np.inf
        price(i, np.flatnonzero(live & (np.arange(n) != i)))
    return np.where(owner >= 0, np.cumsum(live)[owner] - 1, -1), np.array(steps)
