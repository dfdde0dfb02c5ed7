"""One adapter for each API: its request in, its events and its reply out."""
