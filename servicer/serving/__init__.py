"""The life of a request, shared by every front."""
