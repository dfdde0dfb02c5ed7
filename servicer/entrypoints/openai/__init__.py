"""OpenAI's APIs. Each adapter translates a request, and formats its events and its reply."""
