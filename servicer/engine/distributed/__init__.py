"""Runs a model that is split by layers. The first shard leads, and the others follow."""
