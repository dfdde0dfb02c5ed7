"""Text to tokens and back: templates, stop strings, tool calls and reasoning."""
