"""Parses a model's output into text, reasoning and tool calls."""
