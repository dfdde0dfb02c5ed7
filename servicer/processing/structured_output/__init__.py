"""Clients' JSON schemas: what they say, and how much of that a grammar can enforce."""
