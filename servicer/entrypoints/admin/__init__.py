"""The routes for operators: the status, metrics, request records and the list of models."""
