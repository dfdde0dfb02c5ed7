"""Chat messages, tools and chat templates."""
