"""The entrypoints: HTTP, gRPC and the Python handle. Each is an adapter over one Service."""
