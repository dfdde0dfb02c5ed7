"""Decides what to run, cache and evict in each step. This package imports no MLX."""
