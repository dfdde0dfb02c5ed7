"""The `mlx-fleet` command."""
