"""The project's source as syntax trees."""

import ast
import functools
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]


@functools.cache
def source_trees():
    """By path, such as "servicer/config.py". Generated code is left out."""
    packages = (REPOSITORY / name for name in ("deployments", "mlx_fleet", "servicer"))
    paths = (path for package in packages for path in package.rglob("*.py"))
    return {
        str(path.relative_to(REPOSITORY)): ast.parse(path.read_text())
        for path in paths
        if "generated" not in path.parts
    }
