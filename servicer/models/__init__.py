"""Finds a model's files and reads facts from them, without loading the model."""
