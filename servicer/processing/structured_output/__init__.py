"""Structured output: turns JSON schemas, regexes and tool choices into llguidance grammars."""
