"""HTTP, gRPC and the Python handle, each over the one Service."""
