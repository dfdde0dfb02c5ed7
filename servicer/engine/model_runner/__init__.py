"""Executes the scheduler's steps with MLX. Every model, KV cache and array lives here."""
