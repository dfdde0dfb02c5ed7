"""The optional part of the installation, which images and encoder models need."""

import importlib.util

ADVICE = "run `pip install 'mlx-fleet[all]'` and start mlx-fleet again"


def has_extra() -> bool:
    return importlib.util.find_spec("mlx_vlm") is not None
