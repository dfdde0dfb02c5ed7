"""The language models that only mlx-vlm can build. It is imported only when one is loaded."""
