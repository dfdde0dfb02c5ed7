"""The router, which sends requests to replicas."""
