"""The measurements of `mlx-fleet bench`."""
