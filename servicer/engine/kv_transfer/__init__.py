"""The disk tier of the prefix cache, and loads of KV cache from disk or a KV peer. No MLX calls."""
