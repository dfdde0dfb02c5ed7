"""Fetches the models that the tests use, so that the tests themselves need no network."""

from servicer.config import CPU_MODEL, ModelConfig
from servicer.models.source import fetch

if __name__ == "__main__":
    for model in {CPU_MODEL, "auto"}:
        fetch(ModelConfig(model=model), weights=True)
