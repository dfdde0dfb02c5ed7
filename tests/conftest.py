import os

os.environ.setdefault("MLX_DISABLE_COMPILE", "1")

import pytest
from hypothesis import settings

import servicer  # noqa: F401  (chooses the BLAS before a test imports mlx)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Returns a function from a kind of architecture to the folder of such a model."""
    from tests.support.tiny_models import write_tiny_model

    root = tmp_path_factory.mktemp("models")

    def folder(kind="plain"):
        return root / kind if (root / kind).exists() else write_tiny_model(root / kind, kind)

    return folder
