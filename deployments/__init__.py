"""The fleet on Ray Serve: a controller, routers and workers. See docs/architecture.md."""
