"""Settings for the tests and the doctests. They must be made before JAX starts its backend."""

import jax
import pytest

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """Compiled kernels would otherwise pile up to the system's limit on memory maps."""
    yield
    jax.clear_caches()


@pytest.fixture
def on_the_cpu():
    """For tests of threads and meshes, which need the CPU's plan on a host with a GPU too."""
    with jax.default_device("cpu"):
        yield
