"""Starts, finds and stops the Ray node on this machine."""
