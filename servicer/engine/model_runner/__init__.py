"""Owns every MLX object, and carries out steps."""
