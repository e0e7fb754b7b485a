import gc
import os
import shutil

import hypothesis
import jax
import pytest

from plateau_jax.engine import runner
from plateau_jax.report import text

# The same layout on every machine, and more than one device, so that sharding is always tested.
jax.config.update("jax_num_cpu_devices", 2)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
gc.set_threshold(50_000)  # tracing makes many small objects, and collecting them early is slow

# Tiny programs spend their time compiling, here and in the processes that tests start.
QUICK_EMITTERS = "--xla_cpu_use_fusion_emitters=false" if jax.__version_info__ < (0, 11) else ""
if not shutil.which("nvidia-smi"):
    os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {QUICK_EMITTERS}"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

LONGEST = ("test_examples", "test_faults", "test_lever_contract", "test_notebook", "test_workflows")


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.stem not in LONGEST)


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
def quick_jobs():
    """Pacing and rendering take longer than a tiny job trains. Other processes still do both."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "_SECONDS_A_CALL", 0.1)
        patch.setattr(text, "to_png", lambda _: b"")
        patch.setattr(text, "to_pdf", lambda _: b"")
        yield


@pytest.fixture
def optimised(monkeypatch):
    """For a test whose processes train long enough to repay it."""
    monkeypatch.setenv("XLA_FLAGS", f"--xla_backend_optimization_level=1 {QUICK_EMITTERS}")
