import functools
import gc
import os
import ssl

os.environ.setdefault("MLX_DISABLE_COMPILE", "1")
# The tests run in two processes, and a BLAS's idle threads would spin on the other's core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Ray reads this when it is imported. With 1 it finds its address by way of a public one.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import pytest
from hypothesis import settings

from servicer.libraries import keep_open_file_limit  # the package also chooses the BLAS

keep_open_file_limit()
pytest.register_assert_rewrite("tests.support")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
# Each HTTP client would read every root certificate again.
ssl.create_default_context = functools.cache(ssl.create_default_context)
# With the SDKs, Ray and transformers loaded, a full collection is slow.
gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Returns a function from a kind of architecture to the folder of such a model."""
    from tests.support.tiny_models import write_tiny_model

    root = tmp_path_factory.mktemp("models")

    def folder(kind="plain"):
        return root / kind if (root / kind).exists() else write_tiny_model(root / kind, kind)

    return folder


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # Their shared Ray cluster ends after the last of them, so they come together. The operator's
    # tests change it for good, so they come last.
    items.sort(key=lambda item: ("cluster" in item.fixturenames, "test_operations" in item.nodeid))
    # One process takes a group. Two clusters at once would miss their deadlines on two cores.
    for item in items:
        if item.nodeid.startswith(("tests/deployments/", "tests/mlx_fleet/")):
            item.add_marker(pytest.mark.xdist_group("ray"))
