"""Input and output processing: chat templates, images, structured output and output parsers."""
