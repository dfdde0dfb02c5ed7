"""Continuous batching on one MLX thread."""
