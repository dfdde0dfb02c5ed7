"""Decides what to run, keep and evict. It imports no MLX."""
