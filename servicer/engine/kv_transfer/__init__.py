"""Keeps states on disk, and takes them from there or from another worker. It makes no MLX call."""
