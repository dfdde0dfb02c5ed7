"""The checks of `mlx-fleet doctor`."""
