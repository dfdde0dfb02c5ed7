"""Image input for a language model. Only the vision tower needs `mlx-fleet[all]`."""
