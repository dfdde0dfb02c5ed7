"""The request lifecycle, shared by every entrypoint."""
