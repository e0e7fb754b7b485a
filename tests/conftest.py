import gc
import os

import hypothesis
import jax
import pytest

from plateau_jax import devices

# The same layout on every machine, and more than one device, so that sharding is always tested.
jax.config.update("jax_num_cpu_devices", 2)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
gc.set_threshold(50_000)  # tracing makes many small objects, and collecting them early is slow

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps tests out of the user's cache, and compiles each program once for all workers."""
    cache, own = tmp_path_factory.mktemp("cache"), tmp_path_factory.getbasetemp()
    (compiled := (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "xla").mkdir(
        exist_ok=True
    )
    (cache / "xla").symlink_to(compiled)
    os.environ["PLATEAU_JAX_CACHE"] = str(cache)
    jax.config.update("jax_compilation_cache_dir", str(cache / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@pytest.fixture(scope="session", autouse=True)
def quick_compilation():
    """Tiny programs spend their time compiling. The commands and the notebook run optimised."""
    options = devices.compiler_options("cpu") | {"xla_backend_optimization_level": 0}
    with pytest.MonkeyPatch.context() as patch:
        if devices.is_cpu():
            patch.setattr(devices, "compiler_options", lambda *_: options)
        yield
