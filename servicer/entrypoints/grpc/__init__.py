"""The gRPC entrypoint."""
