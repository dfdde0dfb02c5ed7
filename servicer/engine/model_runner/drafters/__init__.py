"""Trained drafters, which read their target model's hidden states. Their modules are mlx-vlm's."""
