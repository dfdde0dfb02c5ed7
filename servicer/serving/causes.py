"""Describes why a request failed, in words that are safe for any reader of its record."""

import re

from servicer.protocol import errors

# The messages of these errors hold only the server's own facts and counts.
_SAFE_TO_RECORD = (
    errors.ContextLengthError,
    errors.OverloadedError,
    errors.PreconditionError,
    errors.UnavailableError,
)
MAX_CHARACTERS = 600


def cause_of(error: Exception) -> str:
    """The cause for a request's record. A message that may quote the request is replaced."""
    if not isinstance(error, errors.FleetError):
        return f"The server failed with {type(error).__name__}. Its log has the details."
    if error.public:
        return error.public[:MAX_CHARACTERS]
    if isinstance(error, errors.InternalError):
        return "The request failed inside the server."
    if isinstance(error, _SAFE_TO_RECORD):
        return error.message[:MAX_CHARACTERS]
    if isinstance(error, errors.NotFoundError):
        return "It went on from an earlier response or item that is not stored."
    # Only the first segment of `param` is one of the API's own fields. The caller may have chosen
    # the later ones.
    field = re.match(r"[a-z_]*", error.param or "")
    subject = f"Its field {field[0]}" if field and field[0] else "The request"
    return f"{subject} was not valid. The caller's error message has the details."
