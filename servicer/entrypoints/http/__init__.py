"""The HTTP machinery that the OpenAI and Anthropic entrypoints share."""
