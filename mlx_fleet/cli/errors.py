"""The error with which a command fails."""


class CommandError(Exception):
    """A failure whose message says what went wrong and what to do. It prints with no traceback."""
