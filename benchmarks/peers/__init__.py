"""Compares mlx-fleet with other MLX servers. Run `python -m benchmarks.peers --help`."""
